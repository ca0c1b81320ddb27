// Whatever the server sends goes into the page as text, never as markup.
const $ = (id) => document.getElementById(id);
const sliders = [...document.querySelectorAll("input[type=range]")];
let request = null;

async function call(path, options = {}) {
  const headers = { "Content-Type": "application/json" };
  if ($("key").value) headers.Authorization = `Bearer ${$("key").value}`;
  const response = await fetch(path, { ...options, headers });
  if (response.ok) return response;
  if (response.status === 401) {
    $("key-field").hidden = false;
    throw new Error($("key").value ? "That API key is wrong." : "This server needs its API key.");
  }
  const body = await response.json().catch(() => null);
  throw new Error(body?.error?.message ?? `The server answered ${response.status}.`);
}

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let buffer = "";
  for (;;) {
    const { value, done } = await reader.read();
    if (done) throw new Error("The connection was lost.");
    const parts = (buffer + value).split("\n\n");
    buffer = parts.pop();
    for (const data of parts.map((part) => part.slice("data: ".length))) {
      if (data === "[DONE]") return;
      const event = JSON.parse(data);
      if (event.error) throw new Error(event.error.message);
      yield event;
    }
  }
}

function showError(error) {
  $("error").textContent = error?.message ?? "";
  $("error").hidden = !error;
}

function showValue(slider) {
  slider.nextElementSibling.value = slider.value === slider.dataset.off ? "off" : slider.value;
}

async function loadModel() {
  showError(null);
  const [model] = (await (await call("v1/models")).json()).data;
  $("model").textContent = `${model.id} · context ${model.limits.context}`;
  $("max_tokens").max = Math.min(model.limits.max_tokens, Math.max(1024, model.sample.max_tokens));
  $("top_k").max = Math.max(200, model.sample.top_k);
  for (const slider of sliders) {
    slider.value = model.sample[slider.id];
    showValue(slider);
  }
  $("prompt").value ||= model.sample.prompt;
  $("chat-field").hidden = !model.chat;
  $("chat").checked = model.chat;
  $("generate").disabled = false;
}

async function generate(signal) {
  const prompt = $("prompt").value;
  const chat = $("chat").checked;
  const body = {
    ...(chat ? { messages: [{ role: "user", content: prompt }] } : { prompt }),
    ...Object.fromEntries(sliders.map((slider) => [slider.id, slider.valueAsNumber])),
    seed: $("seed").value === "" ? null : $("seed").valueAsNumber,
    stream: true,
  };
  $("given").textContent = chat ? `${prompt}\n\n` : prompt;
  $("written").textContent = $("status").textContent = "";
  const path = chat ? "v1/chat/completions" : "v1/completions";
  const started = performance.now();
  const response = await call(path, { method: "POST", body: JSON.stringify(body), signal });
  // A small model writes faster than the page can be laid out, so the page is drawn once a frame.
  const progress = { text: "", tokens: 0, seconds: 0, event: null };
  let frame = null;
  const draw = () => {
    cancelAnimationFrame(frame);
    frame = null;
    if (progress.event) showProgress(progress);
  };
  try {
    for await (const event of events(response)) {
      progress.text += chat ? event.choices[0].delta.content : event.choices[0].text;
      progress.tokens += 1; // the server sends one event for each
      progress.seconds = (performance.now() - started) / 1000;
      progress.event = event;
      frame ??= requestAnimationFrame(draw);
    }
  } finally {
    draw();
  }
}

function showProgress({ text, tokens, seconds, event }) {
  const output = $("output");
  const atEnd = output.scrollHeight - output.scrollTop - output.clientHeight < 40;
  $("written").textContent = text;
  if (atEnd) output.scrollTop = output.scrollHeight;
  const parts = [`${tokens} tokens`, `${(tokens / seconds).toFixed(1)} tokens/s`];
  if (event.system_fingerprint !== "step-0") parts.push(event.system_fingerprint.replace("-", " "));
  if (event.choices[0].finish_reason === "stop") parts.push("end of text");
  $("status").textContent = parts.join(" · ");
}

function setRequest(controller) {
  request = controller;
  $("generate").disabled = request !== null;
  $("stop").disabled = request === null;
}

$("form").addEventListener("submit", async (event) => {
  event.preventDefault();
  showError(null);
  setRequest(new AbortController());
  await generate(request.signal).catch((error) => error.name === "AbortError" || showError(error));
  setRequest(null);
});
$("prompt").addEventListener("keydown", (event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) $("generate").click();
});
$("stop").addEventListener("click", () => request.abort());
$("key").addEventListener("change", () => loadModel().catch(showError));
for (const slider of sliders) slider.addEventListener("input", () => showValue(slider));
loadModel().catch(showError);
