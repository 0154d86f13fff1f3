// The terminal, with the keys that phones lack. It is large, and is loaded when it is first shown.

import { FitAddon } from "@xterm/addon-fit";
import { Terminal as Xterm } from "@xterm/xterm";
import "@xterm/xterm/css/xterm.css";
import type { VNode } from "preact";
import { useRef, useState } from "preact/hooks";
import { Loading } from "../ui/components";
import { keepFocus } from "../ui/forms";
import { useAbortableEffect, useFlag } from "../ui/hooks";
import { Shell } from "./shell";

const SCREEN_READER_KEY = "read-terminal";
const LINK_SCAN_ROWS = 200;
const LINK_SCAN_INTERVAL_MS = 1000;
const DISPOSE_DELAY_MS = 100;

const EXTRA_KEYS: { label: string; sequence: string; spokenName?: string }[] = [
  { label: "Esc", sequence: "\x1b" },
  { label: "Tab", sequence: "\t" },
  { label: "^C", sequence: "\x03", spokenName: "Control C" },
  { label: "←", sequence: "\x1b[D", spokenName: "Left" },
  { label: "↓", sequence: "\x1b[B", spokenName: "Down" },
  { label: "↑", sequence: "\x1b[A", spokenName: "Up" },
  { label: "→", sequence: "\x1b[C", spokenName: "Right" },
  ...["|", "/", "-", "~"].map((character) => ({ label: character, sequence: character })),
];

interface ShellState {
  isConnected?: boolean;
  endReason?: string;
}

/** Returns the last URL on the screen, rejoined if it was wrapped. Sign-in commands print one. */
function findLastLink(terminal: Xterm): string | undefined {
  const buffer = terminal.buffer.active;
  let text = "";
  for (let index = Math.max(buffer.length - LINK_SCAN_ROWS, 0); index < buffer.length; index++) {
    const row = buffer.getLine(index)?.translateToString(true) ?? "";
    const isWrapped = row.length >= terminal.cols;
    text += isWrapped ? row : `${row}\n`;
  }
  return text.match(/https:\/\/[^\s"'<>]+/g)?.at(-1);
}

/** Opens a terminal that fills `container` until `stop` is aborted. */
function openTerminal(container: HTMLElement, stop: AbortSignal): Xterm {
  const terminal = new Xterm({
    fontSize: 13,
    fontFamily: "ui-monospace, Menlo, Consolas, monospace",
    theme: { background: "#12100e" },
    minimumContrastRatio: 4.5,
    screenReaderMode: localStorage.getItem(SCREEN_READER_KEY) !== null,
  });
  const fitAddon = new FitAddon();
  terminal.loadAddon(fitAddon);
  terminal.open(container);

  const observer = new ResizeObserver(() => fitAddon.fit());
  observer.observe(container);
  stop.addEventListener("abort", () => {
    observer.disconnect();
    // xterm has timers of its own that must run before it is disposed of.
    setTimeout(() => terminal.dispose(), DISPOSE_DELAY_MS);
    terminal.element?.remove();
  });
  return terminal;
}

/** Returns the control code for Ctrl with a typed character, if there is one. */
function controlCode(text: string): Uint8Array | undefined {
  return /^[@-~ ]$/.test(text) ? Uint8Array.of(text.charCodeAt(0) & 0x1f) : undefined;
}

function ShellEnded({ reason, onRestart }: { reason: string; onRestart: () => void }): VNode {
  return (
    <>
      <p role="status">Closed: {reason}.</p>
      <button type="button" class="button" onClick={onRestart}>
        Open a new shell
      </button>
    </>
  );
}

export function Terminal({ sandbox }: { sandbox: string }): VNode {
  const container = useRef<HTMLDivElement>(null);
  const xterm = useRef<Xterm>();
  const ctrl = useFlag(false);
  const [link, setLink] = useState<string>();
  const [restarts, setRestarts] = useState(0);
  const [state, setState] = useState<ShellState>({});

  useAbortableEffect(
    (stop) => {
      if (!container.current) return;
      const terminal = openTerminal(container.current, stop);
      xterm.current = terminal;

      const shell = new Shell(sandbox, {
        size: () => ({ cols: terminal.cols, rows: terminal.rows }),
        write: (bytes) => terminal.write(bytes),
        reset: () => terminal.reset(),
        onConnectionChange: (isConnected) => setState({ isConnected }),
        onEnd: (endReason) => setState({ endReason }),
      });
      terminal.onData((text) => {
        const code = ctrl.latest.current ? controlCode(text) : undefined;
        shell.sendInput(code ?? new TextEncoder().encode(text));
        ctrl.set(false);
      });
      terminal.onResize(() => shell.sendSize());

      const linkTimer = setInterval(() => setLink(findLastLink(terminal)), LINK_SCAN_INTERVAL_MS);
      stop.addEventListener("abort", () => clearInterval(linkTimer));

      terminal.focus();
      void shell.run(stop);
    },
    [sandbox, restarts],
  );

  const press = (sequence: string): void => {
    // Full-screen programs ask for the arrow keys in another form.
    const isApplicationMode = xterm.current?.modes.applicationCursorKeysMode;
    xterm.current?.input(isApplicationMode ? sequence.replace("\x1b[", "\x1bO") : sequence);
  };
  const paste = async (): Promise<void> => {
    const text = await navigator.clipboard.readText();
    xterm.current?.paste(text);
  };
  const restart = (): void => {
    setState({});
    setRestarts(restarts + 1);
  };
  const enableScreenReader = (): void => {
    localStorage.setItem(SCREEN_READER_KEY, "yes");
    restart();
  };

  return (
    <>
      <button type="button" class="unseen" onClick={enableScreenReader}>
        Make the terminal readable by screen readers
      </button>
      <div class="terminal-frame">
        <div class="terminal-place" ref={container} />
        {!state.isConnected && (
          <div class="terminal-state">
            {state.endReason ? (
              <ShellEnded reason={state.endReason} onRestart={restart} />
            ) : (
              <Loading>Connecting…</Loading>
            )}
          </div>
        )}
      </div>
      {link && (
        <a class="terminal-link clip" href={link} target="_blank" rel="noopener noreferrer">
          Open {link}
        </a>
      )}
      <div class="keys" role="toolbar" aria-label="Keys" onMouseDown={keepFocus}>
        <button type="button" aria-pressed={ctrl.value} onClick={() => ctrl.set(!ctrl.value)}>
          Ctrl
        </button>
        {EXTRA_KEYS.map(({ label, sequence, spokenName }) => (
          <button type="button" aria-label={spokenName} onClick={() => press(sequence)}>
            {label}
          </button>
        ))}
        {isSecureContext && (
          <button type="button" onClick={() => void paste()}>
            Paste
          </button>
        )}
      </div>
    </>
  );
}
