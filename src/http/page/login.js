// The sign-in form, shown when the daemon requires a token for reading.

import { errorMessage, get, token } from "./api.js";
import { h, readForm } from "./dom.js";
import { requestRefresh } from "./live.js";
import { redraw, state } from "./state.js";
import { withCode } from "./widgets.js";

let loginError = "";

/** @param {Event} event */
async function signIn(event) {
  const bearer = readForm(event)("token");
  try {
    state.identity = await get("whoami", {}, bearer);
    token.set(bearer);
    state.needsLogin = false;
    loginError = "";
    requestRefresh();
  } catch (error) {
    loginError = errorMessage(error);
  }
  redraw();
}

export function signOut() {
  token.forget();
  // Reloading also ends the event stream, and drops all data that was read with the token.
  location.reload();
}

export function login() {
  const input = { name: "token", type: "password", required: true, autofocus: true, autocomplete: "off" };
  const hint = "Unless the settings list `tokens`, the token is in the file `token` in the daemon's state folder.";
  return h(
    "form",
    { class: "card form login", onsubmit: signIn },
    h("h1", {}, "This fleet needs a token"),
    h("p", { class: "muted" }, withCode(hint), " The browser keeps the token until you close this tab."),
    h("label", {}, "Token", h("input", { ...input, "data-test": "login-token" })),
    loginError && h("p", { class: "error", role: "alert", "data-test": "login-error" }, loginError),
    h("button", { class: "button primary", "data-test": "login" }, "Sign in"),
  );
}
