// Building and updating elements. Every string becomes a text node, so users' text can't become markup.

/** @typedef {Node | string | number | false | null | undefined} Leaf */
/** @typedef {Leaf | (Leaf | Leaf[])[]} Content */
/** @typedef {Record<string, string | number | undefined>} Attributes */

/** Control characters are invisible, and these others reorder what follows: a diff could read as another. */
const DECEIVING = /[^\P{Cc}\n\t]|[\u202a-\u202e\u2066-\u2069]/gu;

/** @param {string} text */
const printable = (text) => text.replace(DECEIVING, (one) => `\\u{${one.charCodeAt(0).toString(16)}}`);

/**
 * @template {Element} E
 * @param {E} element
 * @param {Attributes} attributes
 * @param {Content[]} content
 */
function fill(element, attributes, content) {
  for (const [name, value] of Object.entries(attributes)) {
    if (value !== undefined) element.setAttribute(name, String(value));
  }
  for (const leaf of content.flat(2)) {
    if (leaf instanceof Node) element.append(leaf);
    else if (leaf || leaf === 0) element.append(printable(String(leaf)));
  }
  return element;
}

/**
 * @template {keyof HTMLElementTagNameMap} T
 * @param {T} tag
 * @param {Attributes} attributes
 * @param {Content[]} content
 */
export function h(tag, attributes = {}, ...content) {
  return fill(document.createElement(tag), attributes, content);
}

/**
 * @param {string} tag
 * @param {Attributes} attributes
 * @param {Content[]} content
 */
export function svg(tag, attributes, ...content) {
  return fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, content);
}

/** @param {string} id */
export function byId(id) {
  const element = document.getElementById(id);
  if (!element) throw new Error(`the page lacks #${id}`);
  return element;
}

/** @param {Node} node */
const kindOf = (node) => `${node.nodeName} ${node instanceof Element ? node.getAttribute("data-key") : ""}`;

/**
 * @param {Node} shown
 * @param {Node} wanted
 */
function adjust(shown, wanted) {
  if (!(shown instanceof Element && wanted instanceof Element)) {
    if (shown.nodeValue !== wanted.nodeValue) shown.nodeValue = wanted.nodeValue;
    return;
  }
  for (const name of shown.getAttributeNames()) {
    // The reader decides what is unfolded.
    if (name !== "open" && !wanted.hasAttribute(name)) shown.removeAttribute(name);
  }
  for (const { name, value } of wanted.attributes) {
    if (shown.getAttribute(name) !== value) shown.setAttribute(name, value);
  }
  update(shown, [...wanted.childNodes]);
}

/**
 * Makes `parent` show `content` by changing only what differs, which keeps focus, selection and scrolling.
 * Elements with the same `data-key` stand for the same thing.
 * @param {Element} parent
 * @param {Content} content
 */
export function update(parent, content) {
  const wanted = [...h("div", {}, content).childNodes];
  const unused = Map.groupBy(parent.childNodes, kindOf);
  const nodes = wanted.map((node) => {
    const shown = unused.get(kindOf(node))?.shift();
    if (shown) adjust(shown, node);
    return shown ?? node;
  });
  for (const node of [...unused.values()].flat()) node.remove();

  // An element that is moved loses the focus, so the others move around the one that has it.
  const fixed = nodes.find((node) => node.contains(document.activeElement));
  let place = parent.firstChild;
  for (const node of nodes) {
    if (node === place || node === fixed) place = node.nextSibling;
    else parent.insertBefore(node, place);
  }
}
