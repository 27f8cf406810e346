// Asks for a token when the daemon will not be read without one.

import { explain, get, token } from "./api.js";
import { h, submitted } from "./dom.js";
import { cue } from "./live.js";
import { prose } from "./parts.js";
import { redraw, state } from "./state.js";

let refusal = "";

/** @param {Event} event */
async function signIn(event) {
  const bearer = submitted(event)("token");
  try {
    state.identity = await get("whoami", {}, bearer);
    token.set(bearer);
    state.needsLogin = false;
    refusal = "";
    cue();
  } catch (error) {
    refusal = explain(error);
  }
  redraw();
}

export function signOut() {
  token.forget();
  // Loading anew also ends the stream, and drops all that was read with the token.
  location.reload();
}

export function login() {
  const input = { name: "token", type: "password", required: true, autofocus: true, autocomplete: "off" };
  const hint = "Unless the settings list `tokens`, it is the file `token` in the daemon's state folder.";
  return h(
    "form",
    { class: "card form login", onsubmit: signIn },
    h("h1", {}, "This fleet needs a token"),
    h("p", { class: "muted" }, prose(hint), " It is kept until you close this tab."),
    h("label", {}, "Token", h("input", { ...input, "data-test": "login-token" })),
    refusal && h("p", { class: "error", role: "alert", "data-test": "login-error" }, refusal),
    h("button", { class: "button primary", "data-test": "login" }, "Sign in"),
  );
}
