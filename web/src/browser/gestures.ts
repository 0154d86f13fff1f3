// Turns pointers and keyboards into gestures for a remote screen.
//
// A tap clicks, a swipe scrolls, and a finger that rests first drags.

import type { JSX } from "preact";
import type { Gesture, KeyboardGesture } from "../api/types";

const LONG_PRESS_MS = 350;
/** A finger that has moved less than this is still tapping. */
const TAP_SLOP_PX = 8;
const FORWARDED_KEYS = ["Enter", "Tab", "Escape", "ArrowUp", "ArrowDown"];

export type SendGesture = (gesture: Gesture) => void;

/** A position on the remote screen, in fractions of its width and height. */
interface Point {
  x: number;
  y: number;
}

function pointOf(event: JSX.TargetedEvent<HTMLElement, MouseEvent>): Point {
  const bounds = event.currentTarget.getBoundingClientRect();
  return {
    x: (event.clientX - bounds.left) / bounds.width,
    y: (event.clientY - bounds.top) / bounds.height,
  };
}

function pixelsBetween(from: Point, to: Point, element: HTMLElement): number {
  const { width, height } = element.getBoundingClientRect();
  return Math.hypot((to.x - from.x) * width, (to.y - from.y) * height);
}

/** Returns the event handlers for the image that shows the remote screen. */
export function pointerHandlers(send: SendGesture): JSX.DOMAttributes<HTMLImageElement> {
  let state: "idle" | "touching" | "scrolling" | "dragging" = "idle";
  let start: Point = { x: 0, y: 0 };
  let last = start;
  let longPressTimer: number | undefined;

  const pressButton = (): void => {
    state = "dragging";
    send({ do: "down", ...start });
  };
  const finish = (event: PointerEvent): void => {
    if (!event.isPrimary) return;
    clearTimeout(longPressTimer);
    const isTap = state === "touching" && event.type === "pointerup";
    if (isTap) pressButton();
    if (state === "dragging") send({ do: "up", ...last });
    state = "idle";
  };

  return {
    onPointerDown: (event) => {
      if (!event.isPrimary) return;
      // This keeps the keyboard open.
      event.preventDefault();
      event.currentTarget.setPointerCapture(event.pointerId);

      state = "touching";
      start = pointOf(event);
      last = start;
      if (event.pointerType === "mouse") pressButton();
      else longPressTimer = setTimeout(pressButton, LONG_PRESS_MS);
    },
    onPointerMove: (event) => {
      if (!event.isPrimary || state === "idle") return;
      const point = pointOf(event);
      const distance = pixelsBetween(start, point, event.currentTarget);
      if (state === "touching" && distance < TAP_SLOP_PX) return;

      clearTimeout(longPressTimer);
      if (state === "dragging") {
        send({ do: "move", ...point });
      } else {
        state = "scrolling";
        send({ do: "scroll", ...start, right: last.x - point.x, down: last.y - point.y });
      }
      last = point;
    },
    onPointerUp: finish,
    onPointerCancel: finish,
    onContextMenu: (event) => event.preventDefault(),
    onWheel: (event) => {
      const { width, height } = event.currentTarget.getBoundingClientRect();
      const right = event.deltaX / width;
      const down = event.deltaY / height;
      send({ do: "scroll", ...pointOf(event), right, down });
    },
  };
}

/**
 * Mirrors what is typed in a local input. Phones' keyboards compose and correct, and name no keys,
 * so the gestures come from how the input's text changes.
 */
export class TypingTracker {
  /** The characters of the input that have been sent. */
  private sent: string[] = [];

  constructor(private readonly send: (gesture: KeyboardGesture) => void) {}

  /** Starts afresh. Call this whenever the remote focus may have moved. */
  reset(input: HTMLInputElement | null): void {
    this.sent = [];
    if (input) input.value = "";
  }

  onInput(input: HTMLInputElement): void {
    const typed = [...input.value];
    const firstDifference = this.sent.findIndex((character, index) => character !== typed[index]);
    const keptCount = firstDifference < 0 ? this.sent.length : firstDifference;

    for (let count = this.sent.length; count > keptCount; count--) {
      this.send({ do: "key", key: "Backspace" });
    }
    const added = typed.slice(keptCount).join("");
    if (added) this.send({ do: "text", text: added });
    this.sent = typed;
  }

  onKeyDown(event: JSX.TargetedKeyboardEvent<HTMLInputElement>): void {
    const { key, currentTarget: input } = event;
    // Shift+Tab stays local: it is the way out for those with only a keyboard.
    if (event.isComposing || event.shiftKey) return;
    const isBackspaceOnEmpty = key === "Backspace" && !input.value;
    if (!FORWARDED_KEYS.includes(key) && !isBackspaceOnEmpty) return;

    event.preventDefault();
    this.send({ do: "key", key });
    this.reset(input);
  }
}
