// What the pages for text and for sound have in common.
// Whatever the server sends goes into a page as text, never as markup.
export const $ = (id) => document.getElementById(id);
export const sliders = [...document.querySelectorAll("input[type=range]")];
let request = null;

export async function call(path, options = {}) {
  const headers = typeof options.body === "string" ? { "Content-Type": "application/json" } : {};
  if ($("key").value) headers.Authorization = `Bearer ${$("key").value}`;
  const response = await fetch(path, { ...options, headers });
  if (response.ok) return response;
  if (response.status === 401) {
    $("key-field").hidden = false;
    $("key").focus(); // on a phone it is far down the page
    throw new Error($("key").value ? "That API key is wrong." : "This server needs its API key.");
  }
  const body = await response.json().catch(() => null);
  throw new Error(body?.error?.message ?? `The server answered ${response.status}.`);
}

// `showModel(model)` fits the page to the model's card, and `generate(signal)` makes one request.
export function runPlayground(showModel, generate) {
  $("form").addEventListener("submit", async (event) => {
    event.preventDefault();
    showError(null);
    setRequest(new AbortController());
    await generate(request.signal).catch((error) => error.name === "AbortError" || showError(error));
    setRequest(null);
  });
  $("stop").addEventListener("click", () => request.abort());
  $("key").addEventListener("change", () => loadModel(showModel).catch(showError));
  for (const slider of sliders) slider.addEventListener("input", () => showValue(slider));
  loadModel(showModel).catch(showError);
}

async function loadModel(showModel) {
  showError(null);
  const [model] = (await (await call("v1/models")).json()).data;
  $("model").textContent = `${model.id} · context ${model.limits.context}`;
  $("top_k").max = Math.max($("top_k").max, model.sample.top_k);
  showModel(model);
  for (const slider of sliders) {
    slider.value = model.sample[slider.id] ?? slider.defaultValue;
    showValue(slider);
  }
  $("generate").disabled = false;
}

function showError(error) {
  $("error").textContent = error?.message ?? "";
  $("error").hidden = !error;
}

function showValue(slider) {
  slider.nextElementSibling.value = slider.value === slider.dataset.off ? "off" : slider.value;
}

function setRequest(controller) {
  request = controller;
  $("generate").disabled = request !== null;
  $("stop").disabled = request === null;
}
