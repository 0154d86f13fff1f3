// A sandbox's desktop, over VNC. The client is large, so this is loaded when it is first shown.

import Rfb from "@novnc/novnc";
import type { ComponentChildren, VNode } from "preact";
import { useEffect, useMemo, useRef, useState } from "preact/hooks";
import { describeError, getJson, hasStatus, sandboxPath } from "../api/http";
import { backOff } from "../api/retry";
import { socketUrl } from "../api/socket";
import type { KeyboardGesture, Sandbox } from "../api/types";
import { TypingTracker } from "../browser/gestures";
import { visible } from "../state/session";
import { Await, ErrorMessage, TopBar } from "../ui/components";
import { keepFocus, NO_AUTOCORRECT } from "../ui/forms";
import { useAbortableEffect, useFlag, useLoad } from "../ui/hooks";

/** X11's numbers for the keys that type no character. */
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
const CONTROL_KEYSYM = 0xffe3;
const UNICODE_KEYSYM_BASE = 0x0100_0000;

const EXTRA_KEYS = [
  { label: "Esc", key: "Escape" },
  { label: "Tab", key: "Tab" },
  { label: "⌫", key: "Backspace" },
  { label: "←", key: "ArrowLeft" },
  { label: "↓", key: "ArrowDown" },
  { label: "↑", key: "ArrowUp" },
  { label: "→", key: "ArrowRight" },
];

function keysymOf(character: string): number {
  const codePoint = character.codePointAt(0) ?? 0;
  const isLatin1 = codePoint < 0x100;
  return isLatin1 ? codePoint : UNICODE_KEYSYM_BASE + codePoint;
}

/**
 * Shows the desktop in `stage`, and reconnects whenever the connection is lost. Returns the reason
 * if the server refuses permanently, and nothing once `stop` is aborted.
 */
async function stayConnected(
  sandboxId: string,
  stage: HTMLElement,
  onConnectionChange: (vnc: Rfb | undefined) => void,
  stop: AbortSignal,
): Promise<string | undefined> {
  const path = `${sandboxPath(sandboxId)}/desktop`;
  for (let failures = 0; !stop.aborted; failures++) {
    const vnc = new Rfb(stage, socketUrl(path));
    const listeners = new AbortController();
    stop.addEventListener("abort", () => vnc.disconnect(), { signal: listeners.signal });
    vnc.addEventListener("connect", () => {
      failures = 0;
      onConnectionChange(vnc);
    });

    await new Promise((resolve) => vnc.addEventListener("disconnect", resolve));
    listeners.abort();
    onConnectionChange(undefined);

    // A socket does not say why it was refused, but a plain request to the same route does.
    try {
      await getJson(path);
    } catch (error) {
      if (hasStatus(error, 404, 409)) return describeError(error);
    }
    await backOff(failures);
  }
  return undefined;
}

interface KeyboardProps {
  vnc?: Rfb;
  hasControl: boolean;
  /** The desktop itself. A tap on it may move the remote focus, so the keyboard must see taps. */
  children: ComponentChildren;
}

/** Shows the desktop above an input to type in, and the keys that phones lack. */
function WithKeyboard({ vnc, hasControl, children }: KeyboardProps): VNode {
  const input = useRef<HTMLInputElement>(null);
  const ctrl = useFlag(false);

  const press = (keysym = 0): void => {
    const withCtrl = ctrl.latest.current;
    if (withCtrl) vnc?.sendKey(CONTROL_KEYSYM, null, true);
    vnc?.sendKey(keysym, null);
    if (withCtrl) vnc?.sendKey(CONTROL_KEYSYM, null, false);
    ctrl.set(false);
  };
  const sendGesture = (gesture: KeyboardGesture): void => {
    if (gesture.do === "key") {
      press(KEYSYMS[gesture.key]);
      return;
    }
    for (const character of gesture.text) press(keysymOf(character));
  };
  const typing = useMemo(() => new TypingTracker(sendGesture), [vnc]);

  const onInput = (element: HTMLInputElement): void => {
    const isShortcut = ctrl.latest.current;
    typing.onInput(element);
    if (isShortcut) typing.reset(element);
  };
  const pressExtraKey = (key: string): void => {
    press(KEYSYMS[key]);
    typing.reset(input.current);
  };

  const canType = hasControl && vnc !== undefined;
  return (
    <>
      <div class="live-stage" onPointerDownCapture={() => typing.reset(input.current)}>
        {children}
      </div>
      <div class="live-row">
        <input
          ref={input}
          aria-label="Keyboard"
          placeholder={hasControl ? "Tap a window above, then type here" : "Tap “Use it” to type"}
          disabled={!canType}
          enterkeyhint="go"
          {...NO_AUTOCORRECT}
          onInput={(event) => onInput(event.currentTarget)}
          onKeyDown={(event) => typing.onKeyDown(event)}
        />
      </div>
      {canType && (
        <div class="keys" role="toolbar" aria-label="Keys" onMouseDown={keepFocus}>
          <button type="button" aria-pressed={ctrl.value} onClick={() => ctrl.set(!ctrl.value)}>
            Ctrl
          </button>
          {EXTRA_KEYS.map(({ label, key }) => (
            <button
              type="button"
              aria-label={label.length === 1 ? key : undefined}
              onClick={() => pressExtraKey(key)}
            >
              {label}
            </button>
          ))}
        </div>
      )}
    </>
  );
}

function DesktopView({ sandbox: { sandboxID, dormouse } }: { sandbox: Sandbox }): VNode {
  const [vnc, setVnc] = useState<Rfb>();
  const [error, setError] = useState<string>();
  const [hasControl, setHasControl] = useState(false);
  const [isZoomed, setZoomed] = useState(false);
  const stage = useRef<HTMLDivElement>(null);

  // A sandbox cannot sleep while it is watched, so a hidden app disconnects.
  useAbortableEffect(
    async (stop) => {
      if (!visible.value || !stage.current) return;
      setError(await stayConnected(sandboxID, stage.current, setVnc, stop));
    },
    [visible.value],
  );

  useEffect(() => {
    if (!vnc) return;
    vnc.background = "transparent";
    vnc.viewOnly = !hasControl;
    // Taking the focus would close a phone's keyboard.
    vnc.focusOnClick = !matchMedia("(pointer: coarse)").matches;
    vnc.scaleViewport = !isZoomed;
    vnc.dragViewport = isZoomed;
    vnc.clipViewport = isZoomed;
  }, [vnc, hasControl, isZoomed]);

  const describeStatus = (): string => {
    if (error) return "Closed";
    if (!vnc) return "Connecting…";
    return hasControl ? "Shared" : "Watching";
  };

  return (
    <>
      <TopBar
        title={dormouse.name ?? "Desktop"}
        back={dormouse.chat ? `#/chat/${dormouse.chat}` : "#/settings"}
        subtitle={<small role="status">{describeStatus()}</small>}
      >
        <button type="button" class="button small" onClick={() => setZoomed(!isZoomed)}>
          {isZoomed ? "Fit" : "Zoom"}
        </button>
        <button
          type="button"
          class="button small primary"
          onClick={() => setHasControl(!hasControl)}
        >
          {hasControl ? "Watch" : "Use it"}
        </button>
      </TopBar>
      <ErrorMessage error={error} />
      <WithKeyboard vnc={vnc} hasControl={hasControl}>
        <div class="desktop" ref={stage} role="application" aria-label="The desktop" />
      </WithKeyboard>
    </>
  );
}

export function Desktop({ sandboxId }: { sandboxId: string }): VNode {
  const path = `/sandboxes/${encodeURIComponent(sandboxId)}`;
  const sandbox = useLoad(() => getJson<Sandbox>(path), [path]);
  return (
    <>
      {!sandbox.value && <TopBar title="Desktop" back="#/" />}
      <Await on={sandbox}>{(loaded) => <DesktopView sandbox={loaded} />}</Await>
    </>
  );
}
