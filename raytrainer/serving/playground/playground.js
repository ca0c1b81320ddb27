import { $, call, runPlayground, sliders } from "./shared.js";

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

function showModel(model) {
  $("max_tokens").max = Math.min(model.limits.max_tokens, Math.max(1024, model.sample.max_tokens));
  $("prompt").value ||= model.sample.prompt;
  $("chat-field").hidden = !model.chat;
  $("chat").checked = model.chat;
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

$("prompt").addEventListener("keydown", (event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) $("generate").click();
});
runPlayground(showModel, generate);
