// Signing in, choosing the view, and the keyboard.

import { onNewSession, session, signIn } from "./api.js";
import { byId, h, update } from "./dom.js";
import { prose } from "./format.js";
import { togglePause } from "./panel.js";
import { audit } from "./views/audit.js";
import { edges } from "./views/edges.js";
import { entries } from "./views/entries.js";
import { migrations } from "./views/migrations.js";
import { nodes } from "./views/nodes.js";
import { overview } from "./views/overview.js";
import { proposals } from "./views/proposals.js";
import { revocations } from "./views/revocations.js";
import { rotations } from "./views/rotations.js";

const VIEWS = { overview, edges, nodes, entries, rotations, revocations, migrations, proposals, audit };

/** @param {string} name */
const titleOf = (name) => name.charAt(0).toUpperCase() + name.slice(1);

let leaving = new AbortController();

async function navigate() {
  const refusal = await signIn().catch((/** @type {Error} */ error) => error.message);
  const [domain, main] = [session()?.trust_domain, byId("main")];
  leaving.abort();
  leaving = new AbortController();
  byId("controls").hidden = !domain;
  update(byId("domain"), domain);
  if (!domain) {
    document.title = "Bonafide";
    update(byId("views"), null);
    const why = `${titleOf(refusal ?? "this browser has not opened the console's link")}.`;
    const advice = prose("Run `bonafide console` for a new link. Each works once.");
    main.replaceChildren(h("h1", {}, "Locked"), h("p", { class: "note", role: "alert" }, why, " ", advice));
    return;
  }

  const [, wanted, query] = /^#\/(\w*)\??(.*)/.exec(location.hash) ?? [];
  const [name, view] = Object.entries(VIEWS).find(([name]) => name === wanted) ?? ["overview", overview];
  const links = Object.keys(VIEWS).map((one, index) =>
    h(
      "a",
      { href: `#/${one}`, "data-hotkey": index + 1, "aria-current": one === name ? "page" : undefined },
      titleOf(one),
      h("kbd", { "aria-hidden": "true" }, index + 1),
    ),
  );
  update(byId("views"), links);
  document.title = `${titleOf(name)} · ${domain} · Bonafide`;
  const panels = view({ parameters: new URLSearchParams(query), signal: leaving.signal });
  main.replaceChildren(h("h1", {}, titleOf(name)), ...panels);
  main.focus({ preventScroll: true });
  scrollTo(0, 0);
}

/** @param {KeyboardEvent} event */
function onKey(event) {
  const { key, target } = event;
  if (event.ctrlKey || event.metaKey || event.altKey) return;
  if (target instanceof HTMLInputElement && target.type === "search") {
    if (key === "Enter") byId("main").focus({ preventScroll: true });
    return;
  }
  // Of several lists, the one with the focus comes first.
  const selector = key === "/" ? "input[type=search]" : `[data-hotkey="${CSS.escape(key)}"]`;
  const near = target instanceof Element ? target.closest("section")?.querySelector(selector) : null;
  const control = near ?? document.querySelector(selector);
  if (!(control instanceof HTMLElement)) return;
  event.preventDefault();
  if (control instanceof HTMLInputElement) control.focus();
  else control.click();
}

byId("pause").onclick = () => update(byId("pause"), togglePause() ? "Resume" : "Pause");
addEventListener("keydown", onKey);
addEventListener("hashchange", navigate);
onNewSession(navigate);
navigate();
