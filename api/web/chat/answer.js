// Getting one answer into a conversation. It goes on while other views are open.

import { stream } from "../lib/api.js";
import { redraw } from "../lib/dom.js";
import { announce, notify } from "../lib/notices.js";
import { append, promptFor } from "./conversation.js";
import { spoken } from "./markdown.js";
import { fieldsOf } from "./settings.js";
import { conversations, save, writing } from "./store.js";

const SAVE_EVERY_MS = 1000;
const DRAW_EVERY_MS = 40;
const LEAVING_MS = 5000;
const warned = new Set();
let leftAt = -Infinity; // a browser cuts the stream as it leaves the page, which is no fault of the node
addEventListener("beforeunload", () => { leftAt = performance.now(); });

export async function answer(conversation, questionId, model) {
  const body = { model, messages: promptFor(conversation, questionId), ...fieldsOf(conversation) };
  const message = Object.assign(append(conversation, questionId, "assistant", ""), { reasoning: "", model, end: "" });
  const job = { message, controller: new AbortController() };
  const keep = () => conversations.has(conversation.id) && save(conversation); // unless it has been deleted
  const timer = setInterval(keep, SAVE_EVERY_MS);
  writing.set(conversation.id, job);
  save(conversation);
  addEventListener("pagehide", keep);
  try {
    await receive(job, body);
    spoken(message.content).then(announce);
  } catch (error) {
    if (performance.now() - leftAt < LEAVING_MS) return;
    const stopped = job.controller.signal.aborted && job.controller.signal.reason !== "silence";
    const advice = error.code === "context_length_exceeded" ? " A new chat starts with an empty context." : "";
    Object.assign(message, stopped ? { end: "stopped" } : { end: "failed", error: error.message + advice });
  } finally {
    clearInterval(timer);
    removeEventListener("pagehide", keep);
    writing.delete(conversation.id);
    keep();
    redraw();
  }
}

async function receive(job, body) {
  const { message } = job;
  const sent = performance.now();
  let first = null;
  let drawing = null;
  for await (const { model, warning, usage, choices: [choice] } of stream(body, job.controller)) {
    const now = performance.now();
    const { content = "", reasoning_content: reasoning = "" } = choice?.delta ?? {};
    message.model = model || message.model;
    message.content += content;
    message.reasoning += reasoning;
    message.end = choice?.finish_reason ?? message.end;
    if (first === null && content + reasoning) {
      first = now;
      message.stats = { first_token_s: (now - sent) / 1000 };
    }
    if (reasoning) message.stats.thought_s = (now - first) / 1000;
    if (usage && first !== null) {
      message.stats.tokens = usage.completion_tokens;
      if (usage.completion_tokens > 1 && now > first) message.stats.tokens_per_s = (usage.completion_tokens - 1) / ((now - first) / 1000);
    }
    if (warning && !warned.has(warning) && warned.add(warning)) notify(warning, { problem: true });
    drawing ??= setTimeout(() => {
      drawing = null;
      redraw();
    }, DRAW_EVERY_MS);
  }
}
