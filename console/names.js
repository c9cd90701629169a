// The name tree.

import { ask, keepFresh, Refusal, search } from "./api.js";
import { h, show } from "./dom.js";
import { badge, banner, empty, field, filters, prose } from "./parts.js";

const SHOWN = 100;

/** @type {(entry: Named) => Content} */
const about = (entry) => [
  entry.kind !== "directory" && [" ", badge(entry.down ? `${entry.kind}, down` : entry.kind, entry.down || entry.error ? "bad" : "plain")],
  h("span", "dim", " ", [entry.target && `→ ${entry.target}`, entry.kind !== "host" && entry.host && `on ${entry.host}`, ...Object.entries(entry.attributes).map((it) => it.join("=")), entry.error].filter(Boolean).join(" · ")),
];

/** What lies under one name. A level is fetched when it is opened. @type {(path: string, open: Set<string>) => Promise<HTMLElement>} */
async function level(path, open) {
  /** @type {{names: Named[], error: string | null}} */
  const { names, error } = await ask(`api/v1/names?${search({ query: path })}`);
  const branch = async (/** @type {Named} */ entry) => {
    const label = [h("strong", "", /[*[]/.test(path) && !path.endsWith("/*") ? entry.name : entry.name.split("/").at(-1)), about(entry)];
    if (entry.kind !== "directory" && !(entry.kind === "host" && !entry.target)) return h("li", "", label);
    const toggle = async (/** @type {Event} */ { target }) => {
      if (!(target instanceof HTMLDetailsElement)) return;
      if (!target.open) open.delete(entry.name);
      else if (!open.has(entry.name) && open.add(entry.name)) target.append(await level(`${entry.name}/*`, open));
      if (!target.open) target.querySelector("ul")?.remove();
    };
    const inner = open.has(entry.name) && (await level(`${entry.name}/*`, open));
    return h("li", "", h("details", { id: entry.name, open: Boolean(inner), ontoggle: toggle }, h("summary", "", label), inner));
  };
  const more = names.length > SHOWN && h("li", "dim", `and ${names.length - SHOWN} more: narrow the query`);
  return h("ul", "tree", await Promise.all(names.slice(0, SHOWN).map(branch)), more, names.length === 0 && h("li", "dim", path.endsWith("/*") ? "nothing here" : prose(error ?? "")));
}

/** @param {Visit} visit */
export async function namesPage({ main, query, signal }) {
  const [wanted, tree, open] = [query.get("query"), h("div", "card", empty("Loading…", "")), new Set(["/hosts", "/services"])];
  const box = field("Query", h("input", { name: "query", value: wanted, placeholder: "/services/*" }));
  box.className = "grow";
  show(main, h("h1", "", "Names"), filters("names", box), tree);
  await keepFresh(signal, 3000, async () => show(tree, await level(wanted ?? "/*", open))).catch((error) => {
    if (!(error instanceof Refusal) || error.status !== 400) throw error;
    show(tree, banner("bad", prose(error.message)));
  });
}
