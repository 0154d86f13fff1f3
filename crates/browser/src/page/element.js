// Performs one operation on a node, which is `this`. It runs in an isolated world, out of the
// page's reach, and `element.rs` is its only caller.
//
// A result may be a failure:
//   { retry: reason }   The element is not ready, and may be later.
//   { error: reason }   The operation can never work on this element.
//   { gone: true }      The element has left the page.
/* exported perform */
function perform(operation, ...values) {
  const isText = this.nodeType === Node.TEXT_NODE;
  const element = isText ? (this.parentElement ?? this.parentNode?.host) : this;
  if (!element?.isConnected) return { gone: true };

  // A label stands for its control.
  const field = element instanceof HTMLLabelElement ? (element.control ?? element) : element;
  const labels = () => [...(field.labels ?? [])];
  const isInput = field instanceof HTMLInputElement;

  const isDisabled = () => field.matches(":disabled") || !!field.closest('[aria-disabled="true"]');
  const isActive = () => field.getRootNode().activeElement === field;

  // Whether `node` is `ancestor` or lies inside it, through slots and shadow roots too.
  function isWithin(node, ancestor) {
    if (!node) return false;
    if (node === ancestor) return true;
    return isWithin(node.assignedSlot ?? node.parentNode ?? node.host, ancestor);
  }

  function dispatch(...types) {
    for (const type of types) {
      field.dispatchEvent(new Event(type, { bubbles: true, composed: true }));
    }
  }

  // Returns a failure if a click at this point would hit something else.
  function checkUncovered({ x, y }) {
    const root = element.getRootNode();
    const hit = root.elementFromPoint(x, y);
    if (isWithin(hit, element)) return undefined;
    if (labels().some((label) => isWithin(hit, label))) return undefined;
    // Slotted text is hit as its shadow host.
    if (hit && hit === root.host) return undefined;
    const cover = hit ?? document.documentElement;
    return { retry: `it is covered by <${cover.localName}>` };
  }

  // The rectangles of a node, or else of its contents, that are over a pixel wide and high.
  function visibleBoxes(node) {
    let boxes = node.nodeType === Node.TEXT_NODE ? [] : [...node.getClientRects()];
    if (boxes.length === 0) {
      const range = document.createRange();
      range.selectNodeContents(node);
      boxes = [...range.getClientRects()];
    }
    return boxes.filter((box) => box.width > 1 && box.height > 1);
  }

  // The middle of the part of a node's first rectangle that is inside the window.
  function middleOf(node) {
    const box = visibleBoxes(node)[0];
    const middle = (start, end, limit) => (Math.max(start, 0) + Math.min(end, limit)) / 2;
    return {
      x: middle(box.left, box.right, innerWidth),
      y: middle(box.top, box.bottom, innerHeight),
    };
  }

  // Scrolls the node into view, and returns the point at which the mouse reaches it.
  const locate = (willPress) => {
    const shown = [this, ...labels()].find((node) => visibleBoxes(node).length > 0);
    if (!shown || getComputedStyle(element).visibility !== "visible") {
      return { retry: "it is not visible" };
    }
    if (willPress && isDisabled()) return { retry: "it is disabled" };

    const scrolled = shown === this ? element : shown;
    scrolled.scrollIntoViewIfNeeded(true);
    if (checkUncovered(middleOf(shown))) {
      scrolled.scrollIntoView({ block: "center", inline: "center", behavior: "instant" });
    }
    const point = middleOf(shown);
    return checkUncovered(point) ?? point;
  };

  // For an element that shows a frame: converts a point in that frame to one in this document.
  function translatePoint(inner) {
    const box = element.getBoundingClientRect();
    const style = getComputedStyle(element);
    const left = element.clientLeft + parseFloat(style.paddingLeft) + inner.x;
    const top = element.clientTop + parseFloat(style.paddingTop) + inner.y;
    const point = {
      x: box.left + (left * box.width) / element.offsetWidth,
      y: box.top + (top * box.height) / element.offsetHeight,
    };

    const failure = checkUncovered(point);
    if (failure) element.scrollIntoViewIfNeeded(true);
    return failure ?? point;
  }

  // The element itself is asked, since it may be in a closed shadow tree.
  function showsFrameAt({ x, y }) {
    const showsFrame = !!element.contentWindow || element instanceof HTMLEmbedElement;
    return { answer: showsFrame && element.getRootNode().elementFromPoint(x, y) === element };
  }

  // Returns undefined for anything but a checkbox, a radio button or a switch.
  function isChecked() {
    if (isInput && /^(checkbox|radio)$/.test(field.type)) return field.checked;
    const state = field.closest("[aria-checked]")?.ariaChecked;
    if (state === "true") return true;
    if (state === "false") return false;
    return undefined;
  }

  function describe() {
    return {
      origin: self.origin,
      isFileInput: isInput && field.type === "file",
      checked: isChecked(),
    };
  }

  function hasFocus() {
    return { answer: document.hasFocus() && (element === document || isActive()) };
  }

  function takeFocus() {
    field.focus();
    return { answer: isActive() };
  }

  // Selects all of the field's text, so that what is typed next replaces it.
  function focusAndSelect() {
    const otherInputs = /^(checkbox|radio|file|button|submit|reset|image|hidden)$/;
    const isTextInput = isInput && !otherInputs.test(field.type);
    const isTextArea = field instanceof HTMLTextAreaElement;
    if (!isTextInput && !isTextArea && !field.isContentEditable) {
      return { error: "it takes no text" };
    }
    if (!field.checkVisibility({ visibilityProperty: true })) return { retry: "it is not visible" };
    if (isDisabled() || field.readOnly) return { retry: "it is disabled or read-only" };

    if (field.isContentEditable) {
      let editor = field;
      while (editor.parentElement?.isContentEditable) editor = editor.parentElement;
      editor.focus();
      getSelection().selectAllChildren(field);
      return {};
    }

    field.focus();
    field.select();
    if (!isActive()) return { retry: "it does not keep the focus" };
    return { isPicker: /^(date|time|month|week|datetime-local|range|color)$/.test(field.type) };
  }

  // `wanted` has a list of spellings for each option that is to be selected.
  function selectOptions(wanted) {
    if (!(field instanceof HTMLSelectElement)) {
      return { error: "it is no <select>; click it, and then its option" };
    }
    if (isDisabled()) return { retry: "it is disabled" };

    const normalize = (text) => text.trim().toLowerCase().replace(/\s+/g, " ");
    const options = [...field.options].filter((option) => !option.disabled);
    const findOption = (text) =>
      options.find((option) => normalize(option.label) === normalize(text)) ??
      options.find((option) => normalize(option.value) === normalize(text));
    const chosen = wanted.map((spellings) => spellings.map(findOption).find(Boolean));
    if (chosen.includes(undefined)) {
      return { retry: "it has no such option; a snapshot lists those that it has" };
    }
    if (chosen.length > 1 && !field.multiple) return { error: "it takes one option" };

    field.selectedIndex = -1;
    for (const option of chosen) option.selected = true;
    dispatch("input", "change");
    return {};
  }

  function setValue(text) {
    field.value = text;
    dispatch("input", "change");
    if (text && !field.value) {
      return { error: `a ${field.type} field does not take that; a date is YYYY-MM-DD` };
    }
    return {};
  }

  // The check of the origin and the typing are one task, so the page can neither move the focus
  // nor navigate between them.
  function fill(origin, spellings) {
    if (self.origin !== origin) return { error: "its origin has changed" };
    if (field instanceof HTMLSelectElement) return selectOptions([spellings]);
    if (!isInput) return { error: "it is no <input>" };
    const focused = focusAndSelect();
    if (focused.retry || focused.error) return focused;

    const fits = (text) => field.maxLength < 0 || text.length <= field.maxLength;
    const text = spellings.find(fits) ?? spellings[0];
    const isTyped = document.execCommand("insertText", false, text);
    if (!isTyped || !field.value) setValue(text);
    dispatch("keyup", "change");
    return {};
  }

  // Has the element's text drawn as dots.
  function mask() {
    element.style.setProperty("-webkit-text-security", "disc", "important");
    return {};
  }

  function unmask() {
    element.style.removeProperty("-webkit-text-security");
    return {};
  }

  const operations = {
    locate,
    translatePoint,
    showsFrameAt,
    describe,
    hasFocus,
    takeFocus,
    focusAndSelect,
    selectOptions,
    setValue,
    fill,
    mask,
    unmask,
  };
  return operations[operation](...values);
}
