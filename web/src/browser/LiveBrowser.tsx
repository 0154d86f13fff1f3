// The live view of a leased browser, in which the user can take over from the agent.

import type { VNode } from "preact";
import { useEffect, useMemo, useRef, useState } from "preact/hooks";
import { asSentence, NO_TIMEOUT, requestJson } from "../api/http";
import type { ReleasedLease, Scene } from "../api/types";
import { EmptyState, ErrorMessage, IconButton, Loading, TopBar } from "../ui/components";
import { escapeInvisible } from "../ui/format";
import { NO_AUTOCORRECT } from "../ui/forms";
import { useAbortableEffect, useAction } from "../ui/hooks";
import { LEASES_PATH } from "./api";
import { pointerHandlers, type SendGesture, TypingTracker } from "./gestures";
import { LiveSocket, type LiveState } from "./liveSocket";

const MAX_DIALOG_LENGTH = 500;

/** Shows the latest frame. With `send`, the user's taps and swipes go to the page. */
function Frame({ picture, send }: { picture: Blob; send?: SendGesture }): VNode {
  const url = useMemo(() => URL.createObjectURL(picture), [picture]);
  useEffect(() => () => URL.revokeObjectURL(url), [url]);
  const handlers = useMemo(() => send && pointerHandlers(send), [send]);
  return (
    <img
      src={url}
      alt="The browser’s page"
      class={send ? "yours" : ""}
      draggable={false}
      {...handlers}
    />
  );
}

function AddressBar({ scene, send }: { scene: Scene; send: SendGesture }): VNode {
  const { tabs, is_yours: hasControl } = scene;
  const currentTab = tabs.find(({ number }) => number === scene.tab);
  const url = currentTab?.url.replace("about:blank", "") ?? "";

  const openAddress = (event: Event): void => {
    event.preventDefault();
    const form = event.currentTarget as HTMLFormElement;
    const input = form.elements.namedItem("url") as HTMLInputElement;
    send({ do: "go", url: input.value });
    input.blur();
  };

  return (
    <form class="live-row" onSubmit={openAddress}>
      {hasControl && (
        <IconButton icon="back" label="Previous page" onClick={() => send({ do: "back" })} />
      )}
      <input
        key={url}
        name="url"
        aria-label="Address"
        placeholder="Address"
        inputMode="url"
        defaultValue={url}
        readOnly={!hasControl}
        {...NO_AUTOCORRECT}
      />
      {hasControl && tabs.length > 1 && (
        <select
          aria-label="Tab"
          value={scene.tab}
          onChange={(event) => send({ do: "tab", number: Number(event.currentTarget.value) })}
        >
          {tabs.map(({ number }) => (
            <option value={number}>Tab {number}</option>
          ))}
        </select>
      )}
      {hasControl && (
        <IconButton icon="reload" label="Reload" onClick={() => send({ do: "reload" })} />
      )}
    </form>
  );
}

interface PageDialogProps {
  dialog: NonNullable<Scene["dialog"]>;
  send: SendGesture;
}

/** Shows the page's `alert`, `confirm` or `prompt`. */
function PageDialog({ dialog: { kind, message }, send }: PageDialogProps): VNode {
  const reply = useRef<HTMLInputElement>(null);
  const answer = ({ accept }: { accept: boolean }): void =>
    send({ do: "dialog", accept, text: reply.current?.value ?? "" });
  return (
    <section class="card live-dialog" aria-label="The page asks">
      <p class="wrap">The page says: {escapeInvisible(message.slice(0, MAX_DIALOG_LENGTH))}</p>
      {kind === "prompt" && <input ref={reply} aria-label="Your answer" />}
      <div class="pair">
        <button type="button" class="button" onClick={() => answer({ accept: false })}>
          Cancel
        </button>
        <button type="button" class="button primary" onClick={() => answer({ accept: true })}>
          OK
        </button>
      </div>
    </section>
  );
}

function describeControl({ isConnected, scene }: LiveState): string {
  const isReadOnly = scene?.is_yours && !scene.lease.writable;
  const warning = isReadOnly ? " · new logins are not kept" : "";
  if (!isConnected) return `Connecting…${warning}`;
  if (scene?.is_yours) return `You are in control${warning}`;
  return `${scene?.lease.agent ?? "Nobody"} is in control`;
}

function describeProblem({ scene, problem }: LiveState): string | undefined {
  if (scene?.has_crashed) return "The tab has crashed.";
  return problem && asSentence(problem);
}

function mergeUpdate(state: LiveState, update: LiveState): LiveState {
  // A problem is shown until the next scene comes.
  const problem = update.scene ? undefined : state.problem;
  return { ...state, problem, ...update };
}

export function LiveBrowser({ leaseId }: { leaseId: string }): VNode {
  const [state, setState] = useState<LiveState>({});
  const action = useAction();
  const stage = useRef<HTMLDivElement>(null);
  const keyboard = useRef<HTMLInputElement>(null);

  const { socket, typing, send } = useMemo(() => {
    const socket = new LiveSocket(leaseId, (update) => setState((old) => mergeUpdate(old, update)));
    const typing = new TypingTracker((gesture) => socket.send(gesture));
    const send: SendGesture = (gesture) => {
      // Anything but scrolling may move the page's focus.
      if (gesture.do !== "scroll") typing.reset(keyboard.current);
      socket.send(gesture);
    };
    return { socket, typing, send };
  }, []);
  useAbortableEffect((stop) => socket.run(stop), []);

  const { scene, picture, ended, isConnected } = state;
  const isUsersOwnLease = scene?.lease.agent === null;
  const hasControl = scene?.is_yours ?? false;

  const takeOver = (): void => {
    const width = stage.current?.clientWidth ?? 0;
    const height = stage.current?.clientHeight ?? 0;
    send({ do: "take_over", width, height });
  };
  useEffect(() => {
    if (isUsersOwnLease && !hasControl && isConnected) takeOver();
  }, [isUsersOwnLease, hasControl, isConnected]);

  const release = async (): Promise<void> => {
    const path = `${LEASES_PATH}/${leaseId}`;
    const released = await requestJson<ReleasedLease>("DELETE", path, undefined, NO_TIMEOUT);
    setState({ ended: released.problem ?? "its profile is saved" });
  };
  const chooseMainButton = (): { label: string; onClick: () => void } => {
    if (isUsersOwnLease) return { label: "Done", onClick: () => action.run(release) };
    if (scene?.lease.taken_over)
      return { label: "Hand back", onClick: () => send({ do: "hand_back" }) };
    return { label: "Take over", onClick: takeOver };
  };

  const back = scene?.lease.chat ? `#/chat/${scene.lease.chat}` : "#/browsers";
  if (ended) {
    return (
      <>
        <TopBar title="Browser" back={back} />
        <EmptyState icon="globe" title="This browser has closed">
          <p>{asSentence(ended)}</p>
        </EmptyState>
      </>
    );
  }

  const mainButton = chooseMainButton();
  return (
    <>
      <TopBar
        title={`Browser · ${scene?.lease.profile ?? ""}`}
        back={back}
        subtitle={<small role="status">{describeControl(state)}</small>}
      >
        {scene && (
          <button
            type="button"
            class="button small primary"
            aria-disabled={action.busy}
            onClick={mainButton.onClick}
          >
            {mainButton.label}
          </button>
        )}
      </TopBar>
      {scene?.plea && (
        <p class="note live-note wrap">Your agent asks: “{escapeInvisible(scene.plea)}”</p>
      )}
      {scene && <AddressBar scene={scene} send={send} />}
      <ErrorMessage error={action.error ?? describeProblem(state)} />
      <div class="live-stage" ref={stage}>
        {picture ? <Frame picture={picture} send={hasControl ? send : undefined} /> : <Loading />}
        {hasControl && scene?.dialog && <PageDialog dialog={scene.dialog} send={send} />}
      </div>
      <div class="live-row">
        <input
          ref={keyboard}
          aria-label="Keyboard"
          placeholder={hasControl ? "Tap a field above, then type here" : "Take over to type"}
          disabled={!hasControl}
          enterkeyhint="go"
          {...NO_AUTOCORRECT}
          onInput={(event) => typing.onInput(event.currentTarget)}
          onKeyDown={(event) => typing.onKeyDown(event)}
        />
        <button
          type="button"
          class="button small"
          aria-label="Backspace"
          disabled={!hasControl}
          onClick={() => send({ do: "key", key: "Backspace" })}
        >
          ⌫
        </button>
      </div>
    </>
  );
}
