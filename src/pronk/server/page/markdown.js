// Markdown to elements. No text is ever parsed as HTML, and no image is fetched.

import { element } from "./dom.js";

const DEEPEST = 12; // quotes, lists and emphasis nested further stay as they were written
const FENCE = /^( *)(`{3,}(?!.*`)|~{3,}) *(\S*)/;
const HEADING = /^ {0,3}(#{1,6}) +(.*)/;
const RULE = /^ {0,3}([-*_])(?: *\1){2,} *$/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^ {0,3}(?:[-*+]|(\d{1,9})[.)])(?: {1,4}|$)/;
const ALIGNMENT = /^:?-+:?$/;

// Every span has a greatest length, so that unclosed marks cost time in proportion to the text.
const SPAN = new RegExp(
  [
    /\\(?<escaped>[!-/:-@[-`{-~])/,
    /(?<!`)(?<ticks>`{1,8})(?!`)(?<code>.{1,1000}?)(?<!`)\k<ticks>(?!`)/,
    /!?\[(?<label>[^[\]]{0,300})\]\((?<target>(?:[^\s()]|\([^\s()]{0,100}\)){1,2000})(?: "[^"]{0,200}")?\)/,
    /(?<address>https?:\/\/[^\s<>]{0,2000}[^\s<>.,:;!?'")\]*_])/,
    /(?<stars>\*{1,3})(?![\s*])(?<starred>.{1,1000}?)(?<![\s\\]|\s\*)(?<!\*(?=\*(?!\*)))\k<stars>(?!\*)/,
    /(?<![\p{L}\p{N}_])(?<bars>_{1,3})(?![\s_])(?<barred>.{1,1000}?)(?<!\s)\k<bars>(?![\p{L}\p{N}_])/u,
    /~~(?!\s)(?<struck>.{1,1000}?)~~/,
  ].map((pattern) => pattern.source).join("|"),
  "gsu",
);

export function markdown(text) {
  return blocks(text.split(/\r\n?|\n/), 0);
}

export function codeBlock(text, title, className = "") {
  const copy = element("button", { className: "copy" }, ["Copy"]);
  const caption = element("figcaption", {}, [element("span", {}, [title]), copy]);
  return element("figure", { className }, [caption, element("pre", { tabIndex: 0 }, [text])]);
}

function blocks(lines, depth) {
  if (depth > DEEPEST) return [element("p", {}, [lines.join("\n")])];
  const nodes = [];
  for (let at = 0; at < lines.length; ) {
    if (lines[at].trim()) {
      const [node, end] = (readerAt(lines, at) ?? paragraph)(lines, at, depth);
      nodes.push(node);
      at = end;
    } else at++;
  }
  return nodes;
}

/** The function that reads the block which starts here, if one does. Each gives an element and the next line's index. */
function readerAt(lines, at) {
  const line = lines[at];
  if (FENCE.test(line)) return fenced;
  if (HEADING.test(line)) return heading;
  if (RULE.test(line)) return () => [element("hr"), at + 1];
  if (QUOTE.test(line)) return quote;
  if (ITEM.test(line)) return list;
  const under = line.includes("|") && lines[at + 1]?.includes("|") && cells(lines[at + 1]);
  return under && under.every((cell) => ALIGNMENT.test(cell)) ? table : null;
}

function endOf(lines, at, belongs) {
  while (at < lines.length && belongs(lines[at], at)) at++;
  return at;
}

const indentOf = (line) => line.search(/[^ ]|$/);
const outdent = (line, width) => line.slice(Math.min(width, indentOf(line)));

function paragraph(lines, at) {
  const end = endOf(lines, at + 1, (line, index) => line.trim() && !readerAt(lines, index));
  return [element("p", { dir: "auto" }, spans(lines.slice(at, end).join("\n").trim())), end];
}

function heading(lines, at) {
  const [, marks, text] = HEADING.exec(lines[at]);
  return [element(`h${Math.min(marks.length + 1, 6)}`, { dir: "auto" }, spans(text)), at + 1];
}

/** One that is still open, as while it streams, runs to the end. */
function fenced(lines, at) {
  const [, indent, fence, language] = FENCE.exec(lines[at]);
  const closing = new RegExp(`^ *${fence[0]}{${fence.length},}\\s*$`);
  const end = endOf(lines, at + 1, (line) => !closing.test(line));
  return [codeBlock(lines.slice(at + 1, end).map((line) => outdent(line, indent.length)).join("\n"), language), end + 1];
}

function quote(lines, at, depth) {
  const end = endOf(lines, at, (line) => QUOTE.test(line));
  return [element("blockquote", {}, blocks(lines.slice(at, end).map((line) => line.replace(QUOTE, "")), depth + 1)), end];
}

function list(lines, at, depth) {
  const start = ITEM.exec(lines[at])[1];
  const items = [];
  for (let item; (item = ITEM.exec(lines[at] ?? "")) && !item[1] === !start && !RULE.test(lines[at]); ) {
    const least = indentOf(lines[at]) + 2; // models often indent less than the marker is wide
    const end = endOf(lines, at + 1, (line) => !line.trim() || indentOf(line) >= least);
    const rest = lines.slice(at + 1, end).map((line) => outdent(line, item[0].length));
    items.push(element("li", {}, blocks([lines[at].slice(item[0].length), ...rest], depth + 1)));
    at = end;
  }
  return [start ? element("ol", { start }, items) : element("ul", {}, items), at];
}

function cells(line) {
  return line.trim().replace(/^\||(?<!\\)\|$/g, "").split(/(?<!\\)\|/).map((cell) => cell.trim());
}

function table(lines, at) {
  const sides = cells(lines[at + 1]).map((cell) => (cell.endsWith(":") ? (cell[0] === ":" ? "center" : "right") : ""));
  const row = (tag, line) =>
    element("tr", {}, cells(line).map((cell, index) => element(tag, { className: sides[index] ?? "" }, spans(cell))));
  const end = endOf(lines, at + 2, (line) => line.includes("|"));
  const rows = [row("th", lines[at]), ...lines.slice(at + 2, end).map((line) => row("td", line))];
  return [element("div", { className: "table" }, [element("table", {}, rows)]), end];
}

function spans(text, depth = 0) {
  const nodes = [];
  let at = 0;
  for (const match of depth > DEEPEST ? [] : text.matchAll(SPAN)) {
    nodes.push(text.slice(at, match.index), span(match, depth + 1));
    at = match.index + match[0].length;
  }
  return [...nodes, text.slice(at)];
}

function span(match, depth) {
  const { escaped, code, label, target, address, stars, starred, bars, barred, struck } = match.groups;
  if (escaped) return escaped;
  if (code) return element("code", {}, [code]);
  if (struck) return element("del", {}, spans(struck, depth));
  if (address) return link(address, [address]);
  if (target) return /^(https?:\/\/|mailto:)/i.test(target) ? link(target, spans(label || target, depth)) : match[0];
  const strength = (stars ?? bars).length;
  const inner = spans(starred ?? barred, depth);
  return element(strength === 1 ? "em" : "strong", {}, strength === 3 ? [element("em", {}, inner)] : inner);
}

function link(href, children) {
  return element("a", { href, title: href, target: "_blank", rel: "noopener noreferrer" }, children);
}
