// Views describe elements, and `patch` changes only what differs, so that focus, selection and typing survive an
// update. Strings only ever become text nodes and attribute values: what a cluster says cannot become markup.

/**
 * `key` names an element among its siblings, `on…` are listeners, and `vars` are custom CSS properties.
 * @typedef {{key?: string, vars?: Record<string, string | number>, [name: string]: unknown}} Props
 * @typedef {{tag: string, props: Props, children: Child[]}} View
 * @typedef {View | string | false | null | undefined | Children} Child
 * @typedef {Child[]} Children
 */

/** @type {WeakMap<Node, {key: string, props: Props}>} */
const rendered = new WeakMap();

/** @type {(tag: string, props?: Props, ...children: Child[]) => View} */
export const h = (tag, props = {}, ...children) => ({ tag, props, children });

/** @type {(parent: Element, children: Child[]) => void} */
export function patch(parent, children) {
  const old = new Map([...parent.childNodes].map((node) => [rendered.get(node)?.key, node]));
  const nodes = withKeys(children, "").map(([key, view]) => {
    const node = old.get(key) ?? (typeof view === "string" ? new Text() : document.createElement(view.tag));
    old.delete(key);
    if (typeof view !== "string") update(/** @type {HTMLElement} */ (node), view);
    else if (node.nodeValue !== view) node.nodeValue = view;
    rendered.set(node, { key, props: typeof view === "string" ? {} : view.props });
    return node;
  });
  for (const node of old.values()) node.remove();
  let next = parent.firstChild;
  for (const node of nodes) {
    // Moving the focused element would lose its focus, so the other elements are moved around it.
    if (node === next || (node.parentNode && node.contains(document.activeElement))) next = node.nextSibling;
    else parent.insertBefore(node, next);
  }
}

/**
 * A child without a key is identified by its position. A `false` placeholder keeps later positions stable.
 * @type {(children: Child[], path: string) => [string, View | string][]}
 */
function withKeys(children, path) {
  return children.flatMap((child, index) => {
    if (Array.isArray(child)) return withKeys(child, `${path}${index}.`);
    if (!child) return [];
    const key = typeof child === "string" ? `${path}${index}` : `${path}${child.tag}:${child.props.key ?? index}`;
    return [[key, child]];
  });
}

/** @type {(element: HTMLElement, view: View) => void} */
function update(element, { props, children }) {
  const before = rendered.get(element)?.props ?? {};
  patch(element, children);
  for (const name of Object.keys({ ...before, ...props })) {
    const value = props[name];
    if (name === "key" || (value === before[name] && name !== "value")) continue;
    if (name === "vars") {
      // The content security policy allows the CSSOM, and no style attribute.
      for (const [key, variable] of Object.entries(props.vars ?? {}))
        element.style.setProperty(`--${key}`, String(variable));
    } else if (name.startsWith("on") || name === "value") {
      if (Reflect.get(element, name) !== value) Reflect.set(element, name, value ?? null);
    } else if (value === false || value === undefined || value === null) element.removeAttribute(name);
    else element.setAttribute(name, value === true ? "" : String(value));
  }
}

/** @param {string} id of an element in index.html */
export const byId = (id) => /** @type {HTMLElement} */ (document.getElementById(id));

/** @param {Event} event from an input or a select */
export const inputValue = (event) => /** @type {HTMLInputElement} */ (event.target).value;

/**
 * Keeps the browser from submitting the form, and returns a function that reads the form's fields.
 * @param {Event} event
 */
export function readForm(event) {
  event.preventDefault();
  const fields = new FormData(/** @type {HTMLFormElement} */ (event.target));
  return (/** @type {string} */ name) => String(fields.get(name) ?? "").trim();
}
