// Shows the turns. A turn is { asked, answer, reasoning, constraint, facts, startsContext, isBusy }.

import { byId, patch } from "./dom.js";
import { codeBlock, markdown } from "./markdown.js";

const list = byId("turns");
const scroller = byId("scroller");
const shown = new WeakMap(); // for each article, its turn as it was drawn

/** Bring the page up to date. It follows a growing reply, unless the reader has scrolled away. */
export function show(turns, { toEnd = false } = {}) {
  const follows = toEnd || scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 40;
  while (list.children.length > turns.length) list.lastChild.remove();
  for (const [index, turn] of turns.entries()) {
    draw(list.children[index] ?? list.appendChild(byId("turn").content.firstElementChild.cloneNode(true)), turn);
  }
  if (follows) scroller.scrollTop = scroller.scrollHeight;
}

function draw(article, turn) {
  const old = shown.get(article) ?? {};
  const differs = (...names) => names.some((name) => old[name] !== turn[name]);
  const part = (selector) => article.querySelector(selector);
  shown.set(article, { ...turn });
  if (differs("asked")) part(".asked").textContent = turn.asked;
  if (differs("facts")) part(".facts").textContent = turn.facts;
  if (differs("isBusy")) article.setAttribute("aria-busy", turn.isBusy);
  if (differs("startsContext")) part(".dropped").hidden = !turn.startsContext;
  if (differs("reasoning")) {
    patch(part(".reasoning"), markdown(turn.reasoning));
    part("details").hidden = !turn.reasoning;
  }
  if (!old.answer !== !turn.answer || !old.reasoning !== !turn.reasoning) part("details").open = !turn.answer;
  if (differs("answer", "constraint")) {
    const isExact = turn.constraint && turn.answer; // Markdown would hide some of its characters
    patch(part(".answer"), isExact ? [codeBlock(turn.answer, turn.constraint, "verbatim")] : markdown(turn.answer));
  }
}

list.addEventListener("click", async ({ target }) => {
  if (!target.matches(".copy")) return;
  const text = target.closest("figure")?.querySelector("pre").textContent ?? shown.get(target.closest("article")).answer;
  try {
    await navigator.clipboard.writeText(text);
    target.textContent = "Copied";
  } catch {
    // Browsers keep the clipboard from plain HTTP on another machine.
    const source = target.closest("figure")?.querySelector("pre") ?? target.closest("article").querySelector(".answer");
    getSelection().selectAllChildren(source);
    target.textContent = "Selected";
  }
  setTimeout(() => (target.textContent = "Copy"), 1500);
});
