// The conversation: sending, streaming, stopping and regenerating.

import { listModels, streamChat } from "./api.js";
import { byId, element, stored } from "./dom.js";
import { readSettings, showSettings } from "./settings.js";
import { show } from "./transcript.js";

const input = byId("message");
const storedTurns = stored("sessionStorage", "turns", []);
const storedModel = stored("localStorage", "model", "");
let turns = storedTurns.get();
let running = null; // the AbortController of the reply in progress

/** Answer `asked` after the turns `before`. If the server refuses, the page goes back to how it was. */
async function answer(before, asked, onRefusal = () => {}) {
  const settings = readSettings();
  if (!settings) return onRefusal();
  const previous = turns;
  const turn = { asked, answer: "", reasoning: "", constraint: settings.constraint, facts: "", isBusy: true };
  const mine = (turns = [...before.map((each) => ({ ...each })), turn]);
  setRunning(new AbortController());
  show(turns, { toEnd: true });
  try {
    await streamWithinContext(mine, settings, running.signal);
  } catch (error) {
    const wasStopped = running.signal.aborted;
    turn.facts = wasStopped ? "Stopped" : "Interrupted";
    if (!wasStopped) byId("problem").textContent = error.message;
    if (!wasStopped && !turn.answer && !turn.reasoning) {
      turns = previous;
      onRefusal();
    }
  }
  turn.isBusy = false;
  if (turns === mine) byId("announcer").textContent = turn.answer;
  setRunning(null);
  commit();
}

/** While the conversation is too long for the model, leave out the older half of it. */
async function streamWithinContext(all, { system, options }, signal) {
  let first = Math.max(all.findLastIndex((turn) => turn.startsContext), 0);
  for (;;) {
    const said = all.slice(first).flatMap((turn) => [
      { role: "user", content: turn.asked },
      { role: "assistant", content: turn.answer },
    ]);
    const messages = [...(system ? [{ role: "system", content: system }] : []), ...said.slice(0, -1)];
    try {
      return await stream(all.at(-1), { model: byId("model").value, messages, ...options }, signal);
    } catch (error) {
      if (error.code !== "context_length_exceeded" || first === all.length - 1) throw error;
      first = Math.ceil((first + all.length - 1) / 2);
      all.forEach((turn, index) => (turn.startsContext = index === first));
    }
  }
}

async function stream(turn, body, signal) {
  const sentAt = performance.now();
  let firstAt, usage, finishReason, frame;
  for await (const chunk of streamChat(body, signal)) {
    const choice = chunk.choices[0];
    firstAt ??= performance.now();
    usage = chunk.usage;
    finishReason ??= choice?.finish_reason;
    turn.answer += choice?.delta.content ?? "";
    turn.reasoning += choice?.delta.reasoning_content ?? "";
    frame ??= requestAnimationFrame(() => {
      frame = null;
      show(turns);
    });
  }
  const count = usage.completion_tokens;
  const seconds = (performance.now() - firstAt) / 1000;
  const facts = [
    finishReason === "length" && `Cut off by ${count === body.max_tokens ? "the token limit" : "the context"}`,
    `${count} ${count === 1 ? "token" : "tokens"}`,
    count > 1 && seconds > 0.005 && `${((count - 1) / seconds).toFixed(1)} tok/s`, // forced text comes all at once
    `first in ${((firstAt - sentAt) / 1000).toFixed(2)} s`,
  ];
  turn.facts = facts.filter(Boolean).join(" · ");
}

function setRunning(controller) {
  const hadFocus = document.activeElement.matches("#send, #stop, .regenerate");
  running = controller;
  byId("send").hidden = Boolean(running);
  byId("stop").hidden = !running;
  if (running) byId("problem").textContent = "";
  if (hadFocus && hasKeyboard()) input.focus();
}

function commit() {
  storedTurns.set(turns);
  show(turns);
}

function setInput(text) {
  input.value = text;
  fitInput();
}

function fitInput() {
  input.style.height = "auto";
  input.style.height = `${input.scrollHeight}px`;
}

const hasKeyboard = () => !matchMedia("(pointer: coarse)").matches;

byId("composer").onsubmit = (event) => {
  event.preventDefault();
  const asked = input.value.trim();
  if (running || !asked) return;
  setInput("");
  answer(turns, asked, () => setInput([asked, input.value].filter(Boolean).join("\n")));
};
input.oninput = fitInput;
input.onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing || !hasKeyboard()) return;
  event.preventDefault();
  byId("composer").requestSubmit();
};
byId("turns").onclick = ({ target }) => {
  if (target.matches(".regenerate") && !running) answer(turns.slice(0, -1), turns.at(-1).asked);
};
byId("stop").onclick = () => running?.abort();
byId("new").onclick = () => {
  running?.abort();
  turns = [];
  byId("problem").textContent = "";
  commit();
  input.focus();
};
document.onkeydown = ({ key }) => {
  if (key !== "Escape" || byId("login").open) return;
  if (running) running.abort();
  else showSettings(false);
};
byId("model").onchange = () => storedModel.set(byId("model").value);

show(turns, { toEnd: true });
try {
  for (const name of await listModels()) {
    byId("model").append(element("option", { value: name, selected: name === storedModel.get() }, [name]));
  }
} catch (error) {
  byId("problem").textContent = error.message;
}
