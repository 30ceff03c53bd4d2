export const byId = (id) => document.getElementById(id);

/** A new element. Strings among `children` become text, never markup. */
export function element(tag, properties, children = []) {
  const node = Object.assign(document.createElement(tag), properties);
  for (const child of children) node.append(child);
  return node;
}

/** Make `nodes` the children of `parent`, but keep those that are unchanged, and with them the reader's selection. */
export function patch(parent, nodes) {
  const old = [...parent.childNodes];
  const firstChanged = old.findIndex((node, index) => !node.isEqualNode(nodes[index] ?? null));
  const kept = firstChanged < 0 ? old.length : firstChanged;
  for (const node of old.slice(kept)) node.remove();
  for (const node of nodes.slice(kept)) parent.append(node);
}

/** A value kept in `localStorage` or `sessionStorage`. The page works without either, if they are blocked or full. */
export function stored(storage, name, fallback) {
  return {
    get() {
      try {
        return JSON.parse(window[storage].getItem(`pronk.${name}`)) ?? fallback;
      } catch {
        return fallback;
      }
    },
    set(value) {
      try {
        window[storage].setItem(`pronk.${name}`, JSON.stringify(value));
      } catch {}
    },
  };
}
