// Keyboard shortcuts and focus handling.

import { navigate, route } from "./state.js";

/** @type {EventTarget | null} */
let opener = null;
let openCluster = "";

/** Moves the focus into a cluster's panel when the panel opens, and back when it closes. */
export function syncDetailFocus() {
  const panel = document.getElementById("detail");
  const cluster = panel ? route.cluster : "";
  if (cluster === openCluster) return;
  openCluster = cluster;
  if (panel) panel.focus({ preventScroll: true });
  else if (opener instanceof HTMLElement) opener.focus();
}

/** @type {(cell: HTMLElement, key: string) => Element | undefined} */
function neighbour(cell, key) {
  const cells = /** @type {HTMLElement[]} */ ([...(cell.parentElement?.children ?? [])]);
  const index = cells.indexOf(cell);
  const columns = cells.findIndex((other) => other.offsetTop > cells[0].offsetTop);
  const width = columns < 0 ? cells.length : columns;
  const offsets = {
    ArrowLeft: -1,
    ArrowRight: 1,
    ArrowUp: -width,
    ArrowDown: width,
    Home: -index,
    End: cells.length - 1 - index,
  };
  return cells[index + Reflect.get(offsets, key)];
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
  else if (event.key === "Escape" && route.cluster) navigate({ cluster: "" });
  else return;
  event.preventDefault();
}

export function listenToKeys() {
  document.addEventListener("keydown", onKey);
  document.getElementById("main")?.addEventListener("focusin", ({ target }) => {
    opener = target;
  });
  // This runs before the menu entry's own listener, so that a dialog returns the focus to the menu's button.
  const onClick = (/** @type {Event} */ { target }) =>
    closeMenus(/** @type {Element} */ (target).closest("summary")?.parentElement ?? null);
  document.addEventListener("click", onClick, { capture: true });
}
