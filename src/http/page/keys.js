// The keyboard, and where the focus goes.

import { go, route } from "./state.js";

/** @type {EventTarget | null} */
let opener = null;
let opened = "";

/** Takes the focus into a cluster's panel when it opens, and back when it closes. */
export function followDetail() {
  const panel = document.getElementById("detail");
  const cluster = panel ? route.cluster : "";
  if (cluster === opened) return;
  opened = cluster;
  if (panel) panel.focus({ preventScroll: true });
  else if (opener instanceof HTMLElement) opener.focus();
}

/** @type {(cell: HTMLElement, key: string) => Element | undefined} */
function neighbour(cell, key) {
  const cells = /** @type {HTMLElement[]} */ ([...(cell.parentElement?.children ?? [])]);
  const index = cells.indexOf(cell);
  const columns = cells.findIndex((it) => it.offsetTop > cells[0].offsetTop);
  const width = columns < 0 ? cells.length : columns;
  const moves = {
    ArrowLeft: -1,
    ArrowRight: 1,
    ArrowUp: -width,
    ArrowDown: width,
    Home: -index,
    End: cells.length - 1 - index,
  };
  return cells[index + Reflect.get(moves, key)];
}

/** @param {Element | null} keep */
function closeMenus(keep) {
  for (const menu of document.querySelectorAll("details.menu[open]")) {
    if (menu === keep) continue;
    if (menu.contains(document.activeElement)) menu.querySelector("summary")?.focus();
    menu.removeAttribute("open");
  }
}

/** @param {KeyboardEvent} event */
function onKey(event) {
  const target = /** @type {HTMLElement} */ (event.target);
  if (event.ctrlKey || event.metaKey || event.altKey || document.querySelector("dialog[open]")) return;
  const next = target.parentElement?.matches(".cells") && neighbour(target, event.key);
  if (next instanceof HTMLElement) next.focus();
  else if (event.key === "/" && !target.matches("input")) document.getElementById("search")?.focus();
  else if (event.key === "Escape" && document.querySelector("details.menu[open]")) closeMenus(null);
  else if (event.key === "Escape" && route.cluster) go({ cluster: "" });
  else return;
  event.preventDefault();
}

export function listenToKeys() {
  document.addEventListener("keydown", onKey);
  document.getElementById("main")?.addEventListener("focusin", ({ target }) => {
    opener = target;
  });
  // Before the entry's own listener, so that a dialog hands the focus back to the menu's button.
  const onClick = (/** @type {Event} */ { target }) =>
    closeMenus(/** @type {Element} */ (target).closest("summary")?.parentElement ?? null);
  document.addEventListener("click", onClick, { capture: true });
}
