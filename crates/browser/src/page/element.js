// Runs on one node, in a world of our own. A result with `not` says why to try again, and one with `never` why not to.
/* exported act */
function act(what, ...values) {
  const element = this.nodeType === Node.TEXT_NODE ? (this.parentElement ?? this.parentNode?.host) : this;
  if (!element?.isConnected) return { gone: true };
  const field = element instanceof HTMLLabelElement ? (element.control ?? element) : element;
  const isInput = field instanceof HTMLInputElement;
  const above = (node) => node.assignedSlot ?? node.parentNode ?? node.host;
  const isWithin = (node, outer) => !!node && (node === outer || isWithin(above(node), outer));
  const announce = (...types) => {
    for (const type of types) field.dispatchEvent(new Event(type, { bubbles: true, composed: true }));
  };
  const isDisabled = () => field.matches(":disabled") || !!field.closest('[aria-disabled="true"]');
  const isVisible = (node) => node.checkVisibility({ visibilityProperty: true });
  const hasFocus = () => field.getRootNode().activeElement === field;

  function obstacle(x, y) {
    let hit = element.getRootNode().elementFromPoint(x, y);
    if (element.shadowRoot && hit === element) return undefined;
    if (isWithin(hit, element) || [...(field.labels ?? [])].some((label) => isWithin(hit, label))) return undefined;
    // Slotted text is hit as its shadow host.
    if (hit && hit === element.getRootNode().host) return undefined;
    hit ??= document.documentElement;
    return { not: `it is covered by <${hit.localName}>` };
  }

  function boxes(node) {
    const range = document.createRange();
    range.selectNodeContents(node);
    const own = node.nodeType === Node.TEXT_NODE ? [] : [...node.getClientRects()];
    return (own.length > 0 ? own : [...range.getClientRects()]).filter((box) => box.width > 1 && box.height > 1);
  }

  // Selects all that it holds, so that what comes next replaces it.
  function focus() {
    const isText = isInput && !/^(checkbox|radio|file|button|submit|reset|image|hidden)$/.test(field.type);
    if (!isText && !(field instanceof HTMLTextAreaElement) && !field.isContentEditable)
      return { never: "it takes no text" };
    if (!isVisible(field)) return { not: "it is not visible" };
    if (isDisabled() || field.readOnly) return { not: "it is disabled or read-only" };
    if (field.isContentEditable) {
      let host = field;
      while (host.parentElement?.isContentEditable) host = host.parentElement;
      host.focus();
      getSelection().selectAllChildren(field);
      return {};
    }
    field.focus();
    field.select();
    const isPicker = /^(date|time|month|week|datetime-local|range|color)$/.test(field.type);
    return hasFocus() ? { isPicker } : { not: "it does not keep the focus" };
  }

  function choose(wanted) {
    if (!(field instanceof HTMLSelectElement)) return { never: "it is no <select>; click it, and then its option" };
    if (isDisabled()) return { not: "it is disabled" };
    const plain = (text) => text.trim().toLowerCase().replace(/\s+/g, " ");
    const options = [...field.options].filter((option) => !option.disabled);
    const find = (text) =>
      options.find((option) => plain(option.label) === plain(text)) ??
      options.find((option) => plain(option.value) === plain(text));
    const chosen = wanted.map((spellings) => spellings.map(find).find(Boolean));
    if (chosen.includes(undefined)) return { not: "it has no such option; a snapshot lists those that it has" };
    if (chosen.length > 1 && !field.multiple) return { never: "it takes one option" };
    field.selectedIndex = -1;
    for (const option of chosen) option.selected = true;
    announce("input", "change");
    return {};
  }

  function set(text) {
    field.value = text;
    announce("input", "change");
    return text && !field.value ? { never: `a ${field.type} field does not take that; a date is YYYY-MM-DD` } : {};
  }

  const actions = {
    point: (willPress) => {
      const shown = [this, ...(field.labels ?? [])].find((node) => boxes(node).length > 0);
      if (!shown || getComputedStyle(element).visibility !== "visible") return { not: "it is not visible" };
      if (willPress && isDisabled()) return { not: "it is disabled" };
      const middle = () => {
        const box = boxes(shown)[0];
        const between = (start, end, limit) => (Math.max(start, 0) + Math.min(end, limit)) / 2;
        return { x: between(box.left, box.right, innerWidth), y: between(box.top, box.bottom, innerHeight) };
      };
      const scrolled = shown === this ? element : shown;
      scrolled.scrollIntoViewIfNeeded(true);
      if (obstacle(middle().x, middle().y))
        scrolled.scrollIntoView({ block: "center", inline: "center", behavior: "instant" });
      const { x, y } = middle();
      return obstacle(x, y) ?? { x, y };
    },
    // Whether this element shows another document at a point. It is asked itself, since it may be in a closed shadow tree.
    shows_frame_at: ({ x, y }) => ({
      is:
        (!!element.contentWindow || element instanceof HTMLEmbedElement) &&
        element.getRootNode().elementFromPoint(x, y) === element,
    }),
    // Of a frame's element: where a point of that frame is in this one.
    through: (inner) => {
      const [box, style] = [element.getBoundingClientRect(), getComputedStyle(element)];
      const x =
        box.left + ((element.clientLeft + parseFloat(style.paddingLeft) + inner.x) * box.width) / element.offsetWidth;
      const y =
        box.top + ((element.clientTop + parseFloat(style.paddingTop) + inner.y) * box.height) / element.offsetHeight;
      const covered = obstacle(x, y);
      if (covered) element.scrollIntoViewIfNeeded(true);
      return covered ?? { x, y };
    },
    about: () => ({
      origin: self.origin,
      isFile: isInput && field.type === "file",
      checked:
        isInput && /^(checkbox|radio)$/.test(field.type)
          ? field.checked
          : { true: true, false: false }[field.closest("[aria-checked]")?.ariaChecked],
    }),
    focused: () => ({ is: document.hasFocus() && (element === document || hasFocus()) }),
    take_focus: () => {
      field.focus();
      return { is: hasFocus() };
    },
    focus,
    choose,
    set,
    // The check and the typing are one task, so the page cannot move the focus or go elsewhere between them.
    enter: (origin, spellings) => {
      if (self.origin !== origin) return { never: "its origin has changed" };
      if (field instanceof HTMLSelectElement) return choose([spellings]);
      const focused = isInput ? focus() : { never: "it is no <input>" };
      if (focused.not || focused.never) return focused;
      const text = spellings.find((one) => field.maxLength < 0 || one.length <= field.maxLength) ?? spellings[0];
      if (!document.execCommand("insertText", false, text) || !field.value) set(text);
      announce("keyup", "change");
      return {};
    },
    cover: (is) => {
      const name = "-webkit-text-security";
      if (is) element.style.setProperty(name, "disc", "important");
      else element.style.removeProperty(name);
      return {};
    },
  };
  return actions[what](...values);
}
