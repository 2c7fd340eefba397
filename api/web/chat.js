import { KeyNeeded, answer, get, setKey } from "./api.js";
import { clusterView, element } from "./cluster.js";

const TEMPERATURE = 0.6; // the API's own default, 1, makes small models ramble
const REFRESH_MS = 2000;
const $ = (id) => document.getElementById(id);

let messages = [];
let running = null; // the AbortController of the answer under way

function showError(text) {
  Object.assign($("error"), { textContent: text, hidden: !text });
}

function setRunning(controller) {
  running = controller;
  $("send").hidden = Boolean(controller);
  $("stop").hidden = !controller;
}

async function send(content) {
  const log = $("messages");
  const conversation = messages;
  const question = { role: "user", content };
  const [asked, reply] = [element("p", content, "user"), element("p", "", "assistant")];
  log.append(asked, reply);
  log.scrollTop = log.scrollHeight;
  showError("");
  setRunning(new AbortController());
  try {
    const body = { model: $("model").value, messages: [...conversation, question], temperature: TEMPERATURE };
    for await (const piece of answer(body, running.signal, showError)) {
      const following = log.scrollHeight - log.scrollTop - log.clientHeight < 40;
      reply.append(piece);
      if (following) log.scrollTop = log.scrollHeight;
    }
  } catch (error) {
    if (error.name !== "AbortError") showError(error.message);
  }
  if (reply.textContent) {
    conversation.push(question, { role: "assistant", content: reply.textContent });
  } else {
    // Nothing came, so the question goes back into the box to be sent again.
    asked.remove();
    reply.remove();
    $("message").value ||= content;
  }
  setRunning(null);
}

async function refresh() {
  try {
    $("cluster").replaceChildren(...clusterView(await get("/cluster")));
    $("key-form").hidden = true;
  } catch (error) {
    $("key-form").hidden = !(error instanceof KeyNeeded);
    $("cluster").replaceChildren(element("p", error instanceof KeyNeeded ? "This device needs the API key." : error.message));
  }
}

async function listModels() {
  const { data } = await get("/v1/models").catch(() => ({ data: [] })); // refresh() shows what is wrong
  $("models").replaceChildren(...data.filter((model) => !model.embedding).map((model) => new Option(model.id)));
}

$("composer").addEventListener("submit", (event) => {
  event.preventDefault();
  const content = $("message").value;
  if (running || !content.trim()) return;
  $("message").value = "";
  send(content);
});
$("message").addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  $("composer").requestSubmit();
});
$("stop").addEventListener("click", () => running?.abort());
$("new").addEventListener("click", () => {
  running?.abort();
  messages = [];
  $("messages").replaceChildren();
  showError("");
});
$("key-form").addEventListener("submit", (event) => {
  event.preventDefault();
  setKey($("key").value.trim());
  refresh();
});
$("model").addEventListener("focus", listModels);

listModels();
for (;;) {
  await refresh();
  await new Promise((resolve) => setTimeout(resolve, REFRESH_MS));
}
