// The Inventory tab: a row for each cluster, a column for each component, and a mark on what lags.

import { h, inputValue } from "./dom.js";
import { matcher } from "./fleet.js";
import { count, DAY, number } from "./format.js";
import { resource } from "./live.js";
import { navigate, route } from "./state.js";
import { button, clusterLink, empty, icon, timeElement } from "./widgets.js";

/** @import { View } from "./dom.js" */
/** @import { ClusterInventory, Inventory, InventoryComponent } from "./types.js" */

/** A larger table is of no use on a screen, and slow to draw. */
const MAX_ROWS = 200;
const MAX_COLUMNS = 40;
const END_OF_LIFE_WARNING_MS = 60 * DAY;

/** @type {ReturnType<typeof resource<Inventory>>} */
const readInventory = resource("inventory", 15_000);

/** @param {InventoryComponent} component */
const keyOf = ({ kind, namespace, name, software }) => `${kind} ${namespace}/${name} ${software}`;

/** @param {ClusterInventory} cluster */
function clusterText({ name, labels, kubernetes, distribution }) {
  const pairs = Object.entries(labels).map(([key, value]) => `${key}=${value}`);
  return ` ${[name, kubernetes, distribution, ...pairs].join(" ")}`.toLowerCase();
}

/**
 * The components in the order of their columns: those that lag somewhere first, then those in the most clusters.
 * @param {ClusterInventory[]} clusters
 */
function columnsOf(clusters) {
  /** @type {Map<string, {key: string, component: InventoryComponent, clusters: number, lags: boolean}>} */
  const columns = new Map();
  for (const component of clusters.flatMap((cluster) => cluster.components)) {
    const key = keyOf(component);
    const column = columns.get(key) ?? { key, component, clusters: 0, lags: false };
    column.clusters += 1;
    column.lags ||= Boolean(component.lagsBehind);
    columns.set(key, column);
  }
  return [...columns.values()].sort((a, b) => Number(b.lags) - Number(a.lags) || b.clusters - a.clusters);
}

/** @param {ClusterInventory} cluster */
function endOfLifeCell({ endOfLife, endOfLifeKnownOn }) {
  if (!endOfLife) return h("td", { class: "muted" }, "unknown");
  const left = new Date(endOfLife).getTime() - Date.now();
  const category = left <= 0 ? "failed" : left < END_OF_LIFE_WARNING_MS && "stuck";
  const props = { title: `As known on ${endOfLifeKnownOn}`, "data-test": "end-of-life" };
  return h("td", props, category && icon(category), endOfLife, left <= 0 && " (ended)");
}

/** @type {(cluster: string, key: string, component: InventoryComponent | undefined) => View} */
function versionCell(cluster, key, component) {
  if (!component) return h("td", { key });
  const { version, lagsBehind, images, name, status } = component;
  const text = status && status !== "deployed" ? `${version} (${status})` : version;
  const title = [lagsBehind && `Lags behind ${lagsBehind}`, ...(images ?? [])].filter(Boolean).join("\n");
  const data = { "data-test": "component", "data-cluster": cluster, "data-name": name };
  return h("td", { key, title, class: lagsBehind && "lagging", ...data }, lagsBehind && icon("stuck"), text);
}

/** @type {(cluster: ClusterInventory, keys: string[]) => View} */
function row(cluster, keys) {
  const { name, reachable, message, lastSeen, kubernetes, distribution, distributionVersion, unread } = cluster;
  const components = new Map(cluster.components.map((component) => [keyOf(component), component]));
  const kubelets = Object.entries(cluster.kubelets).map(([version, nodes]) => `${version} (${number(nodes)})`);
  const seen = lastSeen ? ["last seen ", timeElement(lastSeen)] : "never seen";
  const notRead = unread.map((item) => item.kind).join(", ");
  return h(
    "tr",
    { key: name, "data-test": "inventory-row", "data-cluster": name },
    h(
      "th",
      { scope: "row" },
      clusterLink(name),
      !reachable && h("small", { title: message }, icon("stuck"), "Unreachable, ", seen),
      notRead && h("small", { title: unread.map((item) => item.message).join("\n") }, `Not read: ${notRead}`),
    ),
    h("td", {}, kubernetes, h("small", {}, `${distribution} ${distributionVersion ?? ""}`)),
    h(
      "td",
      {},
      kubelets.map((text) => h("div", {}, text)),
    ),
    endOfLifeCell(cluster),
    keys.map((key) => versionCell(name, key, components.get(key))),
  );
}

/** @type {(name: "q" | "component", label: string) => View} */
const searchBox = (name, label) =>
  h("input", {
    id: name === "q" && "search",
    type: "search",
    placeholder: label,
    "aria-label": label,
    "data-test": `search-${name}`,
    value: route[name],
    oninput: (/** @type {Event} */ event) => navigate({ [name]: inputValue(event) }),
  });

export function inventory() {
  const { value, error } = readInventory({});
  const [matchesCluster, matchesComponent] = [route.q, route.component].map(matcher);
  const onlyLagging = route.lagging === "true";
  const matching = (value?.clusters ?? []).filter((cluster) => matchesCluster(clusterText(cluster)));
  const columns = columnsOf(matching).filter(
    ({ key, lags }) => matchesComponent(key.toLowerCase()) && (lags || !onlyLagging),
  );
  const allKeys = new Set(columns.map((column) => column.key));
  const clusters = matching.filter(
    ({ components }) => !onlyLagging || components.some((own) => own.lagsBehind && allKeys.has(keyOf(own))),
  );
  const shownColumns = columns.slice(0, MAX_COLUMNS);
  const keys = shownColumns.map((column) => column.key);
  const headings = shownColumns.map(({ key, component: { kind, namespace, name, software } }) => {
    const title = software && software !== name ? `${name} (${software})` : name;
    return h("th", { key, scope: "col" }, title, h("small", {}, namespace ? `${kind} in ${namespace}` : kind));
  });
  const fixedHeadings = ["Cluster", "Kubernetes", "Kubelets", "End of life"];
  const table = h(
    "table",
    {},
    h(
      "thead",
      {},
      h(
        "tr",
        {},
        fixedHeadings.map((text) => h("th", { scope: "col" }, text)),
        headings,
      ),
    ),
    h(
      "tbody",
      {},
      clusters.slice(0, MAX_ROWS).map((cluster) => row(cluster, keys)),
    ),
  );
  const isCut = clusters.length > MAX_ROWS || columns.length > MAX_COLUMNS;
  const notes = [
    `${count(clusters.length, "cluster")}, ${count(columns.length, "component")}.`,
    isCut && `The table has the first ${MAX_ROWS} clusters and ${MAX_COLUMNS} components; search for others.`,
    value?.refreshing && "The clusters are being read.",
    value && error,
    ...(value?.warnings ?? []),
  ];
  const toggle = () => navigate({ lagging: onlyLagging ? "" : "true" });
  return [
    h(
      "search",
      { class: "filters" },
      searchBox("q", "Cluster name or label=value"),
      searchBox("component", "Component name, kind or namespace"),
      button([icon("stuck"), "Only what lags"], toggle, { class: "chip", "aria-pressed": String(onlyLagging) }),
    ),
    h(
      "section",
      { class: "card" },
      h(
        "header",
        {},
        h("h2", {}, "Inventory"),
        value && h("span", { class: "muted" }, notes.filter(Boolean).join(" ")),
      ),
      clusters.length
        ? h("div", { class: "inventory", tabindex: 0, role: "region", "aria-label": "Inventory" }, table)
        : empty(error ?? (value ? "Nothing matches." : "Reading the clusters…")),
    ),
  ];
}
