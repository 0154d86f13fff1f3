// A sandbox's desktop, live. It is large, and is loaded when it is first shown.

import Rfb from "@novnc/novnc";
import type { VNode } from "preact";
import { useEffect, useMemo, useRef, useState } from "preact/hooks";
import { Refused, boxPath, explain, get } from "../api/http";
import { backOff } from "../api/stream";
import type { Sandbox } from "../api/types";
import { Typing } from "../browser/gestures";
import { visible } from "../state/session";
import { useLoad, useUntilGone } from "../ui/hooks";
import { Await, Bar, Problem, VERBATIM } from "../ui/components";

/** X's numbers for keys. */
const KEYSYMS: Record<string, number | undefined> = {
  Backspace: 0xff08,
  Tab: 0xff09,
  Enter: 0xff0d,
  Escape: 0xff1b,
  ArrowLeft: 0xff51,
  ArrowUp: 0xff52,
  ArrowRight: 0xff53,
  ArrowDown: 0xff54,
};
const CONTROL = 0xffe3;
const KEYS: [label: string, key: string][] = [
  ["Esc", "Escape"],
  ["Tab", "Tab"],
  ["⌫", "Backspace"],
  ["←", "ArrowLeft"],
  ["↓", "ArrowDown"],
  ["↑", "ArrowUp"],
  ["→", "ArrowRight"],
];

function keysymOf(letter: string): number {
  const point = letter.codePointAt(0) ?? 0;
  return point < 0x100 ? point : 0x0100_0000 + point;
}

/** Connects again after any cut. Returns only with why it never will. */
async function follow(
  id: string,
  stage: HTMLElement,
  use: (screen?: Rfb) => void,
  stop: AbortSignal,
): Promise<string> {
  for (let failures = 0; !stop.aborted; failures++) {
    const [screen, lost] = [
      new Rfb(stage, `${location.origin.replace("http", "ws")}${boxPath(id)}/desktop`),
      new AbortController(),
    ];
    stop.addEventListener("abort", () => screen.disconnect(), { signal: lost.signal });
    screen.addEventListener("connect", () => {
      failures = 0;
      use(screen);
    });
    await new Promise((resolve) => screen.addEventListener("disconnect", resolve));
    lost.abort();
    use();
    // A socket does not say why it was refused.
    const why = await get(`${boxPath(id)}/desktop`).catch((error: unknown) => error);
    if (why instanceof Refused && [404, 409].includes(why.status)) return explain(why);
    await backOff(failures);
  }
  return "";
}

function Screen({ sandbox: { sandboxID, dormouse } }: { sandbox: Sandbox }): VNode {
  const [[screen, setScreen], [problem, setProblem]] = [useState<Rfb>(), useState<string>()];
  const [[isYours, setYours], [isZoomed, setZoomed]] = [useState(false), useState(false)];
  const [stage, keyboard, control] = [
    useRef<HTMLDivElement>(null),
    useRef<HTMLInputElement>(null),
    useRef(false),
  ];
  const [isControl, showControl] = useState(false);
  const setControl = (is: boolean): void => showControl((control.current = is));

  // While it is watched it cannot sleep.
  useUntilGone(
    (gone) =>
      visible.value &&
      stage.current &&
      follow(sandboxID, stage.current, setScreen, gone).then(setProblem),
    [visible.value],
  );
  useEffect(() => {
    if (!screen) return;
    screen.background = "transparent";
    screen.viewOnly = !isYours;
    // A phone's keyboard stays up.
    screen.focusOnClick = !matchMedia("(pointer: coarse)").matches;
    screen.scaleViewport = !isZoomed;
    screen.clipViewport = screen.dragViewport = isZoomed;
  }, [screen, isYours, isZoomed]);

  const press = (keysym = 0): void => {
    if (control.current) screen?.sendKey(CONTROL, null, true);
    screen?.sendKey(keysym, null);
    if (control.current) screen?.sendKey(CONTROL, null, false);
    setControl(false);
  };
  const typing = useMemo(
    () =>
      new Typing(({ key, text }) =>
        key
          ? press(KEYSYMS[String(key)])
          : [...String(text)].map(keysymOf).forEach((keysym) => press(keysym)),
      ),
    [screen],
  );
  const canType = isYours && !!screen;
  const who = !screen ? "Connecting…" : isYours ? "Shared" : "Watching";
  return (
    <>
      <Bar
        title={dormouse.name ?? "Desktop"}
        back={dormouse.chat ? `#/chat/${dormouse.chat}` : "#/settings"}
        below={<small role="status">{problem ? "Closed" : who}</small>}
      >
        <button type="button" class="button small" onClick={() => setZoomed(!isZoomed)}>
          {isZoomed ? "Fit" : "Zoom"}
        </button>
        <button type="button" class="button small primary" onClick={() => setYours(!isYours)}>
          {isYours ? "Watch" : "Use it"}
        </button>
      </Bar>
      <Problem error={problem} />
      <div class="live-stage" onPointerDownCapture={() => typing.reset(keyboard.current)}>
        <div class="desktop" ref={stage} role="application" aria-label="The desktop" />
      </div>
      <div class="live-row">
        <input
          ref={keyboard}
          aria-label="Keyboard"
          placeholder={isYours ? "Tap a window above, then type here" : "Tap “Use it” to type"}
          disabled={!canType}
          enterkeyhint="go"
          {...VERBATIM}
          onInput={({ currentTarget }) => {
            const isShortcut = control.current;
            typing.changed(currentTarget);
            if (isShortcut) typing.reset(currentTarget);
          }}
          onKeyDown={(event) => typing.pressed(event)}
        />
      </div>
      {canType && (
        <div
          class="keys"
          role="toolbar"
          aria-label="Keys"
          onMouseDown={(event) => event.preventDefault()}
        >
          <button type="button" aria-pressed={isControl} onClick={() => setControl(!isControl)}>
            Ctrl
          </button>
          {KEYS.map(([label, key]) => (
            <button
              type="button"
              aria-label={label.length === 1 ? key : undefined}
              onClick={() => {
                press(KEYSYMS[key]);
                typing.reset(keyboard.current);
              }}
            >
              {label}
            </button>
          ))}
        </div>
      )}
    </>
  );
}

export function Desktop({ id }: { id: string }): VNode {
  const sandbox = useLoad(() => get<Sandbox>(`/sandboxes/${encodeURIComponent(id)}`), [id]);
  return (
    <>
      {!sandbox.value && <Bar title="Desktop" back="#/" />}
      <Await on={sandbox}>{(value) => <Screen sandbox={value} />}</Await>
    </>
  );
}
