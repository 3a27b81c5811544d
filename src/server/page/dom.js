/**
 * Strings among the children become text, never markup.
 * @param {string} tag
 * @param {(Node | string)[]} [children]
 * @param {object} [properties]
 * @returns {HTMLElement}
 */
export function element(tag, children = [], properties = {}) {
  const node = Object.assign(document.createElement(tag), properties);
  for (const child of children) node.append(child);
  return node;
}

/**
 * Leaves unchanged children alone, so that a selection outlasts the next token.
 * @param {Element} parent
 * @param {Node[]} children
 */
export function updateChildren(parent, children) {
  children.forEach((child, i) => {
    const old = parent.childNodes[i];
    if (!old) parent.append(child);
    else if (!old.isEqualNode(child)) old.replaceWith(child);
  });
  while (parent.childNodes.length > children.length) parent.lastChild.remove();
}

/**
 * @param {string} text
 * @param {HTMLElement} button says so for a moment
 */
export async function copyText(text, button) {
  if (navigator.clipboard) {
    await navigator.clipboard.writeText(text);
  } else {
    // Plain HTTP to another machine has no clipboard object.
    const field = document.body.appendChild(document.createElement("textarea"));
    field.value = text;
    field.select();
    document.execCommand("copy");
    field.remove();
  }
  button.textContent = "Copied";
  setTimeout(() => (button.textContent = "Copy"), 1500);
}
