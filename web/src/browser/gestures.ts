// Turns fingers and keyboards into gestures. A tap clicks, a swipe scrolls, and a finger that rests first drags.

import type { JSX } from "preact";
import type { Gesture } from "./api";

const REST_MS = 350;
const SLOP_PX = 8;
const KEYS = /^(Enter|Tab|Escape|ArrowUp|ArrowDown)$/;

type Send = (gesture: Gesture) => void;
type Pointing = JSX.TargetedEvent<HTMLElement, MouseEvent>;

function place({ currentTarget, clientX, clientY }: Pointing): { x: number; y: number } {
  const box = currentTarget.getBoundingClientRect();
  return { x: (clientX - box.left) / box.width, y: (clientY - box.top) / box.height };
}

export function pointer(send: Send): JSX.DOMAttributes<HTMLImageElement> {
  let doing: "nothing" | "touching" | "scrolling" | "dragging" = "nothing";
  let [start, last, timer] = [{ x: 0, y: 0 }, { x: 0, y: 0 }, 0];
  const grab = (): void => {
    doing = "dragging";
    send({ do: "down", ...start });
  };
  const end = (event: PointerEvent): void => {
    if (!event.isPrimary) return;
    clearTimeout(timer);
    if (doing === "touching" && event.type === "pointerup") grab();
    if (doing === "dragging") send({ do: "up", ...last });
    doing = "nothing";
  };
  return {
    onPointerDown: (event) => {
      if (!event.isPrimary) return;
      // The keyboard stays open.
      event.preventDefault();
      event.currentTarget.setPointerCapture(event.pointerId);
      [start, last, doing] = [place(event), place(event), "touching"];
      if (event.pointerType === "mouse") grab();
      else timer = window.setTimeout(grab, REST_MS);
    },
    onPointerMove: (event) => {
      const [now, { width, height }] = [place(event), event.currentTarget.getBoundingClientRect()];
      if (!event.isPrimary || doing === "nothing") return;
      if (
        doing === "touching" &&
        Math.hypot((now.x - start.x) * width, (now.y - start.y) * height) < SLOP_PX
      )
        return;
      clearTimeout(timer);
      if (doing === "dragging") send({ do: "move", ...now });
      else send({ do: "scroll", ...start, right: last.x - now.x, down: last.y - now.y });
      [doing, last] = [doing === "dragging" ? doing : "scrolling", now];
    },
    onPointerUp: end,
    onPointerCancel: end,
    onContextMenu: (event) => event.preventDefault(),
    onWheel: (event) => {
      const { width, height } = event.currentTarget.getBoundingClientRect();
      send({
        do: "scroll",
        ...place(event),
        right: event.deltaX / width,
        down: event.deltaY / height,
      });
    },
  };
}

/** Phones' keyboards compose and correct, and name no keys, so what counts is how the text in a field changes. */
export class Typing {
  private sent: string[] = [];

  constructor(private readonly send: Send) {}

  /** For when the page's focus may have moved. */
  reset(field: HTMLInputElement | null): void {
    this.sent = [];
    if (field) field.value = "";
  }

  changed(field: HTMLInputElement): void {
    const now = [...field.value];
    const differs = this.sent.findIndex((letter, at) => letter !== now[at]);
    const same = differs < 0 ? this.sent.length : differs;
    this.sent.slice(same).forEach(() => this.send({ do: "key", key: "Backspace" }));
    if (now.length > same) this.send({ do: "text", text: now.slice(same).join("") });
    this.sent = now;
  }

  pressed(event: JSX.TargetedKeyboardEvent<HTMLInputElement>): void {
    const { key, currentTarget, isComposing, shiftKey } = event;
    // Shift and Tab is the way out, for those with only a keyboard.
    if (
      isComposing ||
      shiftKey ||
      !(KEYS.test(key) || (key === "Backspace" && !currentTarget.value))
    )
      return;
    event.preventDefault();
    this.send({ do: "key", key });
    this.reset(currentTarget);
  }
}
