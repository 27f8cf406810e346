// The page's entry point: draws the header, the banners and the current tab.

import { attention, findProblems } from "./attention.js";
import { detail } from "./detail.js";
import { byId, h, patch } from "./dom.js";
import { events } from "./events.js";
import { humanize, shortTime } from "./format.js";
import { grid } from "./grid.js";
import { inventory } from "./inventory.js";
import { listenToKeys, syncDetailFocus } from "./keys.js";
import { startPolling } from "./live.js";
import { login, signOut } from "./login.js";
import { navigate, redraw, route, start, state } from "./state.js";
import { steerButton } from "./steer.js";
import { timeline } from "./timeline.js";
import { button, empty, icon, withCode } from "./widgets.js";

/** @import { Child, View } from "./dom.js" */

const TABS = new Map(Object.entries({ fleet: grid, timeline, inventory, events }));
const THEMES = ["auto", "light", "dark"];
const THEME_STORAGE_KEY = "fleetup.theme";

const theme = () => localStorage.getItem(THEME_STORAGE_KEY) ?? "auto";

function nextTheme() {
  localStorage.setItem(THEME_STORAGE_KEY, THEMES[(THEMES.indexOf(theme()) + 1) % THEMES.length]);
  redraw();
}

function header() {
  const { fleet, identity, outage } = state;
  const tabs = [...TABS.keys()].map((tab) =>
    button(humanize(tab), () => navigate({ tab }), {
      class: "tab",
      "aria-current": route.tab === tab && "page",
      "data-test": `tab-${tab}`,
    }),
  );
  return [
    h("span", { class: "brand" }, h("img", { src: "assets/logo.svg", alt: "", width: 24, height: 24 }), "fleetup"),
    h("nav", { class: "grow" }, fleet && tabs),
    fleet && h("span", { class: outage ? "pulse failed" : "pulse done" }, outage ? "Offline" : "Live"),
    button(`Theme: ${theme()}`, nextTheme, { class: "button quiet" }),
    identity &&
      button(identity.kind === "person" ? `Sign out ${identity.name}` : "Sign out", signOut, {
        class: "button quiet",
        title: `${identity.name}: ${identity.grants.join("; ")}`,
        "data-test": "sign-out",
      }),
    fleet && !fleet.status.paused && steerButton({ verb: "pause" }, { "data-test": "pause-all" }, "Pause all"),
  ];
}

/** @type {(category: string, title: string, text: Child, action?: Child) => View} */
const banner = (category, title, text, action) =>
  h(
    "div",
    { class: `banner ${category}`, role: "alert" },
    icon(category),
    h("p", { class: "grow" }, h("strong", {}, title), " ", text),
    action,
  );

function banners() {
  const { fleet, outage, readAt } = state;
  const { paused, fleetError } = fleet?.status ?? {};
  const resume = steerButton({ verb: "resume" }, { "data-test": "resume-all" }, "Resume all");
  const note = paused && `By ${paused.by} at ${shortTime(paused.at)}${paused.reason ? `: ${paused.reason}` : "."}`;
  return [
    outage && banner("failed", outage, [fleet && `This is the status as of ${shortTime(readAt)}. `, "Trying again."]),
    paused && banner("held", "Everything is paused, automatic rollbacks too.", note, resume),
    fleetError && banner("stuck", "The fleet file on disk has not been loaded.", withCode(fleetError)),
  ];
}

function draw() {
  const { fleet, needsLogin, outage } = state;
  const problemClusters = fleet ? findProblems(fleet).clusters : 0;
  document.title = `${outage ? "(offline) " : problemClusters ? `(${problemClusters}) ` : ""}fleetup`;
  document.documentElement.dataset.theme = theme();
  patch(byId("header"), header());
  patch(byId("main"), [
    banners(),
    needsLogin && login(),
    fleet ? [attention(fleet), (TABS.get(route.tab) ?? grid)(fleet)] : !needsLogin && !outage && empty("Loading…"),
  ]);
  patch(byId("side"), [fleet && route.cluster && detail(fleet, route.cluster)]);
  syncDetailFocus();
}

start(draw);
listenToKeys();
startPolling();
