// A leased browser as it is now, and taking it over.

import type { VNode } from "preact";
import { useEffect, useMemo, useRef, useState } from "preact/hooks";
import { UNHURRIED, call, explain } from "../api/http";
import { revealed } from "../ui/format";
import { useAction, useUntilGone } from "../ui/hooks";
import { Bar, Empty, IconButton, Problem, VERBATIM, Waiting } from "../ui/components";
import { type Gesture, LEASES, type Scene } from "./api";
import { Typing, pointer } from "./gestures";
import { type News, Watch } from "./liveSocket";

type Send = (gesture: Gesture) => void;

function Picture({ picture, send }: { picture: Blob; send?: Send }): VNode {
  const [url, handlers] = [
    useMemo(() => URL.createObjectURL(picture), [picture]),
    useMemo(() => send && pointer(send), [send]),
  ];
  useEffect(() => () => URL.revokeObjectURL(url), [url]);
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

function Address({ scene: { tabs, tab, is_yours }, send }: { scene: Scene; send: Send }): VNode {
  const url = tabs.find(({ number }) => number === tab)?.url.replace("about:blank", "") ?? "";
  const open = (event: Event): void => {
    event.preventDefault();
    const field = (event.currentTarget as HTMLFormElement).elements.namedItem(
      "url",
    ) as HTMLInputElement;
    send({ do: "go", url: field.value });
    field.blur();
  };
  return (
    <form class="live-row" onSubmit={open}>
      {is_yours && (
        <IconButton icon="back" label="Previous page" onClick={() => send({ do: "back" })} />
      )}
      <input
        key={url}
        name="url"
        aria-label="Address"
        placeholder="Address"
        inputMode="url"
        defaultValue={url}
        readOnly={!is_yours}
        {...VERBATIM}
      />
      {is_yours && tabs.length > 1 && (
        <select
          aria-label="Tab"
          value={tab}
          onChange={(event) => send({ do: "tab", number: Number(event.currentTarget.value) })}
        >
          {tabs.map(({ number }) => (
            <option value={number}>Tab {number}</option>
          ))}
        </select>
      )}
      {is_yours && (
        <IconButton icon="reload" label="Reload" onClick={() => send({ do: "reload" })} />
      )}
    </form>
  );
}

function Dialog({
  dialog: { kind, message },
  send,
}: {
  dialog: NonNullable<Scene["dialog"]>;
  send: Send;
}): VNode {
  const reply = useRef<HTMLInputElement>(null);
  const answer = (accept: boolean): void =>
    send({ do: "dialog", accept, text: reply.current?.value ?? "" });
  return (
    <section class="card live-dialog" aria-label="The page asks">
      <p class="wrap">The page says: {revealed(message.slice(0, 500))}</p>
      {kind === "prompt" && <input ref={reply} aria-label="Your answer" />}
      <div class="pair">
        <button type="button" class="button" onClick={() => answer(false)}>
          Cancel
        </button>
        <button type="button" class="button primary" onClick={() => answer(true)}>
          OK
        </button>
      </div>
    </section>
  );
}

export function Live({ lease }: { lease: string }): VNode {
  const [[{ scene, picture, problem, ended, isConnected }, setNews], action] = [
    useState<News>({}),
    useAction(),
  ];
  const [stage, keyboard] = [useRef<HTMLDivElement>(null), useRef<HTMLInputElement>(null)];
  const { watch, typing, send } = useMemo(() => {
    const watch = new Watch(lease, (news) =>
      setNews((old) => ({ ...old, ...(news.scene && { problem: undefined }), ...news })),
    );
    const typing = new Typing((gesture) => watch.send(gesture));
    const send: Send = (gesture) => {
      if (gesture.do !== "scroll") typing.reset(keyboard.current);
      watch.send(gesture);
    };
    return { watch, typing, send };
  }, []);
  useUntilGone((gone) => watch.run(gone), []);

  const [isOwn, isYours] = [scene?.lease.agent === null, !!scene?.is_yours];
  const takeOver = (): void =>
    send({
      do: "take_over",
      width: stage.current?.clientWidth ?? 0,
      height: stage.current?.clientHeight ?? 0,
    });
  useEffect(() => {
    if (isOwn && !isYours && isConnected) takeOver();
  }, [isOwn, isYours, isConnected]);
  const release = async (): Promise<void> => {
    const { problem } = await call<{ problem: string | null }>(
      "DELETE",
      `${LEASES}/${lease}`,
      undefined,
      UNHURRIED,
    );
    setNews({ ended: problem ?? "its profile is saved" });
  };

  const back = scene?.lease.chat ? `#/chat/${scene.lease.chat}` : "#/browsers";
  if (ended) {
    return (
      <>
        <Bar title="Browser" back={back} />
        <Empty icon="globe" title="This browser has closed">
          <p>{explain(new Error(ended))}</p>
        </Empty>
      </>
    );
  }
  const who = !isConnected
    ? "Connecting…"
    : isYours
      ? "You are in control"
      : `${scene?.lease.agent ?? "Nobody"} is in control`;
  const keeps = scene && !scene.lease.writable && isYours ? " · new logins are not kept" : "";
  return (
    <>
      <Bar
        title={`Browser · ${scene?.lease.profile ?? ""}`}
        back={back}
        below={<small role="status">{who + keeps}</small>}
      >
        {scene && (
          <button
            type="button"
            class="button small primary"
            aria-disabled={action.busy}
            onClick={() =>
              isOwn
                ? action.run(release)
                : scene.lease.taken_over
                  ? send({ do: "hand_back" })
                  : takeOver()
            }
          >
            {isOwn ? "Done" : scene.lease.taken_over ? "Hand back" : "Take over"}
          </button>
        )}
      </Bar>
      {scene?.plea && <p class="note live-note wrap">Your agent asks: “{revealed(scene.plea)}”</p>}
      {scene && <Address scene={scene} send={send} />}
      <Problem
        error={
          action.error ??
          (scene?.has_crashed ? "The tab has crashed." : problem && explain(new Error(problem)))
        }
      />
      <div class="live-stage" ref={stage}>
        {picture ? <Picture picture={picture} send={isYours ? send : undefined} /> : <Waiting />}
        {isYours && scene?.dialog && <Dialog dialog={scene.dialog} send={send} />}
      </div>
      <div class="live-row">
        <input
          ref={keyboard}
          aria-label="Keyboard"
          placeholder={isYours ? "Tap a field above, then type here" : "Take over to type"}
          disabled={!isYours}
          enterkeyhint="go"
          {...VERBATIM}
          onInput={(event) => typing.changed(event.currentTarget)}
          onKeyDown={(event) => typing.pressed(event)}
        />
        <button
          type="button"
          class="button small"
          aria-label="Backspace"
          disabled={!isYours}
          onClick={() => send({ do: "key", key: "Backspace" })}
        >
          ⌫
        </button>
      </div>
    </>
  );
}
