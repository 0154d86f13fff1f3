// The terminal, with the keys that phones lack. It is large, and is loaded when it is first shown.

import { FitAddon } from "@xterm/addon-fit";
import { Terminal as Xterm } from "@xterm/xterm";
import "@xterm/xterm/css/xterm.css";
import type { VNode } from "preact";
import { useRef, useState } from "preact/hooks";
import { useUntilGone } from "../ui/hooks";
import { Waiting } from "../ui/components";
import { Shell } from "./shell";

const KEYS: [label: string, sent: string, name?: string][] = [
  ["Esc", "\x1b"],
  ["Tab", "\t"],
  ["^C", "\x03", "Control C"],
  ["←", "\x1b[D", "Left"],
  ["↓", "\x1b[B", "Down"],
  ["↑", "\x1b[A", "Up"],
  ["→", "\x1b[C", "Right"],
  ...["|", "/", "-", "~"].map((letter): [string, string] => [letter, letter]),
];
const OPTIONS = {
  fontSize: 13,
  fontFamily: "ui-monospace, Menlo, Consolas, monospace",
  theme: { background: "#12100e" },
  minimumContrastRatio: 4.5,
};

/** The last web address on the screen, put together again if it was wrapped. Sign-ins print one. */
function lastLink({ buffer: { active }, cols }: Xterm): string | undefined {
  const rows = Array.from(
    { length: Math.min(active.length, 200) },
    (_, back) => active.getLine(active.length - 1 - back)?.translateToString(true) ?? "",
  );
  const text = rows
    .reverse()
    .map((row) => (row.length < cols ? `${row}\n` : row))
    .join("");
  return text.match(/https:\/\/[^\s"'<>]+/g)?.at(-1);
}

export function Terminal({ sandbox }: { sandbox: string }): VNode {
  const [place, xterm, control] = [useRef<HTMLDivElement>(null), useRef<Xterm>(), useRef(false)];
  const [[isControl, showControl], [link, setLink], [round, setRound]] = [
    useState(false),
    useState<string>(),
    useState(0),
  ];
  const [state, setState] = useState<{ connected?: boolean; ended?: string }>({});
  const setControl = (is: boolean): void => showControl((control.current = is));

  useUntilGone(
    (gone) => {
      if (!place.current) return;
      const [terminal, fit] = [
        (xterm.current = new Xterm({
          ...OPTIONS,
          screenReaderMode: localStorage.getItem("read-terminal") !== null,
        })),
        new FitAddon(),
      ];
      terminal.loadAddon(fit);
      terminal.open(place.current);
      const shell = new Shell(sandbox, {
        size: () => ({ cols: terminal.cols, rows: terminal.rows }),
        write: (bytes) => terminal.write(bytes),
        reset: () => terminal.reset(),
        connected: (connected) => setState({ connected }),
        ended: (ended) => setState({ ended }),
      });
      terminal.onData((text) => {
        const isLetter = control.current && /^[@-~ ]$/.test(text);
        shell.type(
          isLetter ? Uint8Array.of(text.charCodeAt(0) & 0x1f) : new TextEncoder().encode(text),
        );
        setControl(false);
      });
      terminal.onResize(() => shell.resize());
      const [watcher, looking] = [
        new ResizeObserver(() => fit.fit()),
        setInterval(() => setLink(lastLink(terminal)), 1000),
      ];
      watcher.observe(place.current);
      terminal.focus();
      void shell.run(gone);
      gone.addEventListener("abort", () => {
        watcher.disconnect();
        clearInterval(looking);
        // It has timers of its own that must run first.
        setTimeout(() => terminal.dispose(), 100);
        terminal.element?.remove();
      });
    },
    [sandbox, round],
  );

  const press = (sent: string): void =>
    xterm.current?.input(
      xterm.current.modes.applicationCursorKeysMode ? sent.replace("\x1b[", "\x1bO") : sent,
    );
  const restart = (): void => {
    setState({});
    setRound(round + 1);
  };
  const readAloud = (): void => {
    localStorage.setItem("read-terminal", "yes");
    restart();
  };
  return (
    <>
      <button type="button" class="unseen" onClick={readAloud}>
        Make the terminal readable by screen readers
      </button>
      <div class="terminal-frame">
        <div class="terminal-place" ref={place} />
        {!state.connected && (
          <div class="terminal-state">
            {state.ended ? (
              <>
                <p role="status">Closed: {state.ended}.</p>
                <button type="button" class="button" onClick={restart}>
                  Open a new shell
                </button>
              </>
            ) : (
              <Waiting>Connecting…</Waiting>
            )}
          </div>
        )}
      </div>
      {link && (
        <a class="terminal-link clip" href={link} target="_blank" rel="noopener noreferrer">
          Open {link}
        </a>
      )}
      {/* Keeping the focus in the terminal keeps a phone's keyboard up. */}
      <div
        class="keys"
        role="toolbar"
        aria-label="Keys"
        onMouseDown={(event) => event.preventDefault()}
      >
        <button type="button" aria-pressed={isControl} onClick={() => setControl(!isControl)}>
          Ctrl
        </button>
        {KEYS.map(([label, sent, name]) => (
          <button type="button" aria-label={name} onClick={() => press(sent)}>
            {label}
          </button>
        ))}
        {isSecureContext && (
          <button
            type="button"
            onClick={() =>
              void navigator.clipboard.readText().then((text) => xterm.current?.paste(text))
            }
          >
            Paste
          </button>
        )}
      </div>
    </>
  );
}
