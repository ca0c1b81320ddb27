import { $, call, runPlayground, sliders } from "./shared.js";

let limits = null;

function showModel(model) {
  limits = model.limits;
  $("seconds").max = limits.max_seconds;
  $("upload-limits").textContent = `· up to ${limits.max_prompt_seconds} seconds`;
  for (const id of ["guidance", "match_guidance"]) $(id).parentElement.hidden = !(id in model.sample);
  $("tags").hidden = !model.tags.length;
  $("tags").replaceChildren($("tags").firstElementChild, ...model.tags.map(tagChoice));
}

function tagChoice(tag) {
  const label = document.createElement("label");
  label.append(Object.assign(document.createElement("input"), { type: "checkbox", value: tag }), tag);
  return label;
}

async function generate(signal) {
  const form = new FormData();
  const [file] = $("prompt_audio").files;
  // A browser may report a refused upload as a lost connection, so the size is checked here.
  if (file?.size > limits.max_upload_bytes) {
    throw new Error(`That file is larger than this server's limit of ${limits.max_upload_bytes} bytes.`);
  }
  if (file) form.set("prompt_audio", file);
  for (const field of [...sliders, $("seed")]) {
    if (field.value !== "" && !field.parentElement.hidden) form.set(field.id, field.value);
  }
  for (const box of $("tags").querySelectorAll(":checked")) form.append("tags", box.value);
  if (!form.has("tags")) form.delete("guidance");
  form.set("response_format", "json");
  const started = performance.now();
  $("status").textContent = "generating…";
  try {
    const sound = await (await call("v1/audio/generations", { method: "POST", body: form, signal })).json();
    showSound(sound);
    const took = (performance.now() - started) / 1000;
    $("status").textContent = `${sound.seconds.toFixed(1)} s of sound · made in ${took.toFixed(1)} s`;
  } catch (error) {
    $("status").textContent = "";
    throw error;
  }
}

function showSound({ wav, spectrogram }) {
  const bytes = Uint8Array.from(atob(wav), (character) => character.charCodeAt(0));
  URL.revokeObjectURL($("player").src);
  $("player").src = $("download").href = URL.createObjectURL(new Blob([bytes], { type: "audio/wav" }));
  $("spectrogram").src = `data:image/png;base64,${spectrogram}`;
  $("result").hidden = false;
}

function movePlayhead() {
  const player = $("player");
  $("playhead").style.left = `${(100 * player.currentTime) / player.duration || 0}%`;
}

function followPlayer() {
  movePlayhead();
  if (!$("player").paused) requestAnimationFrame(followPlayer);
}

$("player").addEventListener("play", followPlayer);
for (const change of ["seeked", "emptied"]) $("player").addEventListener(change, movePlayhead);
$("spectrogram").addEventListener("click", ({ offsetX, target }) => {
  $("player").currentTime = ($("player").duration * offsetX) / target.clientWidth;
});
$("prompt_audio").addEventListener("change", () => ($("clear").hidden = !$("prompt_audio").value));
$("clear").addEventListener("click", () => {
  $("prompt_audio").value = "";
  $("clear").hidden = true;
});
runPlayground(showModel, generate);
