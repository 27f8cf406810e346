// The sign-in form, shown when the daemon requires a credential for reading.

import { errorMessage, get, isUnauthorized, post, token } from "./api.js";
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

export async function signOut() {
  try {
    if (state.identity?.kind === "person") await post("sign-out", {}, "");
  } catch (error) {
    if (!isUnauthorized(error)) return alert(`You are still signed in. ${errorMessage(error)}`);
  }
  token.forget();
  // Reloading also ends the event stream, and drops all data that was read with the token.
  location.reload();
}

export function login() {
  const input = { name: "token", type: "password", required: true, autofocus: true, autocomplete: "off" };
  const hint = state.signInUrl
    ? "Or use a token."
    : "Unless the settings list `tokens`, the token is in the file `token` in the daemon's state folder.";
  const href = `${state.signInUrl}?${new URLSearchParams({ view: location.hash.slice(1) })}`;
  const [kind, label] = state.signInUrl ? ["button", "Use the token"] : ["button primary", "Sign in"];
  return h(
    "form",
    { class: "card form login", onsubmit: signIn },
    h("h1", {}, state.signInUrl ? "Sign in to this fleet" : "This fleet needs a token"),
    state.signInUrl && h("a", { class: "button primary", href, "data-test": "sign-in" }, "Sign in"),
    h("p", { class: "muted" }, withCode(hint), " The browser keeps the token until you close this tab."),
    h("label", {}, "Token", h("input", { ...input, "data-test": "login-token" })),
    loginError && h("p", { class: "error", role: "alert", "data-test": "login-error" }, loginError),
    h("button", { class: kind, "data-test": "login" }, label),
  );
}
