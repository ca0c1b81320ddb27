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

const isChat = () => $("chat-view").checked;
let messages = [];

function showModel(model) {
  $("max_tokens").max = Math.min(model.limits.max_tokens, Math.max(1024, model.sample.max_tokens));
  $("views").hidden = !model.chat;
  if (model.chat) $("chat-view").checked = true;
  else $("prompt").value ||= model.sample.prompt;
  showView();
}

function showView() {
  const chat = isChat();
  document.body.classList.toggle("chat", chat);
  for (const part of document.querySelectorAll("[data-chat]")) part.hidden = !chat;
  $("output").hidden = chat;
  $("status").textContent = "";
  $("prompt-label").textContent = chat ? "Message" : "Prompt";
  $("generate").textContent = chat ? "Send" : "Generate";
  $("prompt").rows = chat ? 2 : 5;
  $("prompt").required = chat;
  $("prompt").placeholder = chat
    ? "Enter sends, and Shift+Enter adds a line."
    : "Text for the model to continue. Ctrl+Enter generates.";
}

async function continueText(signal) {
  const prompt = $("prompt").value;
  $("given").textContent = prompt;
  $("written").textContent = "";
  await stream("v1/completions", { prompt }, signal, $("output"), ({ text }) => ($("written").textContent = text));
}

async function chat(signal) {
  const question = { role: "user", content: $("prompt").value };
  const answer = { role: "assistant", content: "" };
  const system = $("system").value.trim() ? [{ role: "system", content: $("system").value }] : [];
  const history = messages; // New chat may replace it meanwhile
  const [asked, answered] = [addTurn(question), addTurn(answer)];
  $("prompt").value = "";
  $("prompt").focus();
  let hasBegun = false;
  try {
    const body = { messages: [...system, ...history, question] };
    await stream("v1/chat/completions", body, signal, $("conversation"), ({ text, reasoning }) => {
      hasBegun = true;
      answered.querySelector("details").hidden = !reasoning;
      answered.querySelector("details p").textContent = reasoning;
      answered.lastElementChild.textContent = answer.content = text;
    });
  } finally {
    // An answer that was stopped stays in the conversation. A message that got none goes back to be edited.
    if (hasBegun) history.push(question, answer);
    else {
      asked.remove();
      answered.remove();
      $("prompt").value ||= question.content;
    }
  }
}

function addTurn({ role, content }) {
  const turn = $("turn").content.firstElementChild.cloneNode(true);
  turn.classList.add(role);
  turn.ariaLabel = role;
  turn.lastElementChild.textContent = content;
  $("conversation").append(turn);
  $("conversation").scrollTop = $("conversation").scrollHeight;
  return turn;
}

// Make one request, and call `show` with all that has been written. `pane` stays scrolled to its end.
async function stream(path, fields, signal, pane, show) {
  const body = {
    ...fields,
    ...Object.fromEntries(sliders.map((slider) => [slider.id, slider.valueAsNumber])),
    seed: $("seed").value === "" ? null : $("seed").valueAsNumber,
    stream: true,
  };
  $("status").textContent = "";
  const started = performance.now();
  const response = await call(path, { method: "POST", body: JSON.stringify(body), signal });
  // A small model writes faster than the page can be laid out, so the page is drawn once a frame.
  const progress = { text: "", reasoning: "", tokens: 0, seconds: 0, event: null };
  let frame = null;
  const draw = () => {
    cancelAnimationFrame(frame);
    frame = null;
    if (!progress.event) return;
    const atEnd = pane.scrollHeight - pane.scrollTop - pane.clientHeight < 40;
    show(progress);
    showStatus(progress);
    if (atEnd) pane.scrollTop = pane.scrollHeight;
  };
  try {
    for await (const event of events(response)) {
      const [{ text, delta }] = event.choices;
      progress.text += text ?? delta.content ?? "";
      progress.reasoning += delta?.reasoning_content ?? "";
      progress.tokens += 1; // the server sends one event for each
      progress.seconds = (performance.now() - started) / 1000;
      progress.event = event;
      frame ??= requestAnimationFrame(draw);
    }
  } finally {
    draw();
  }
}

function showStatus({ tokens, seconds, event }) {
  const [{ finish_reason: finish, delta }] = event.choices;
  const parts = [`${tokens} token${tokens === 1 ? "" : "s"}`, `${(tokens / seconds).toFixed(1)} tokens/s`];
  if (event.system_fingerprint !== "step-0") parts.push(event.system_fingerprint.replace("-", " "));
  if (finish === "stop" && !delta) parts.push("end of text");
  if (finish === "length" && delta) parts.push("cut at Max tokens");
  $("status").textContent = parts.join(" · ");
}

$("views").addEventListener("change", showView);
$("new-chat").addEventListener("click", () => {
  $("stop").click();
  messages = [];
  $("conversation").replaceChildren();
  $("status").textContent = "";
  $("error").hidden = true;
  $("prompt").focus();
});
$("prompt").addEventListener("keydown", (event) => {
  const sends = event.ctrlKey || event.metaKey || (isChat() && !event.shiftKey);
  if (event.key !== "Enter" || !sends || event.isComposing) return;
  event.preventDefault();
  $("generate").click();
});
showView();
runPlayground(showModel, (signal) => (isChat() ? chat : continueText)(signal));
