// What is waiting for the owner's answer.
//
// A card can appear at any moment, under a thumb that is on its way to something else. So its buttons are dead until
// it has stood still for a while with nobody typing, a press counts only if it began after that, and it never takes
// the focus.

import type { RefObject, VNode } from "preact";
import { useRef, useState } from "preact/hooks";
import { Refused, chatPath, request } from "../api/http";
import type { Approval } from "../api/types";
import { revealed } from "../ui/format";
import { useAction, useUntilGone } from "../ui/hooks";
import { Icon } from "../ui/Icon";
import { Problem } from "../ui/components";
import { Patch } from "../ui/Code";

const STILL_MS = 1000;

export function Detail({
  chat,
  asked: { detail, rule, image },
}: {
  chat: string;
  asked: Approval;
}): VNode | null {
  if (!detail) return null;
  if (rule) return <p>{detail}</p>;
  const picture = image && `${chatPath(chat)}/files/${image}?name=page.jpg`;
  return (
    <>
      {picture && (
        <a href={picture} target="_blank" class="evidence">
          <img class="evidence" src={picture} alt="The page as it is now" />
        </a>
      )}
      {detail.startsWith("--- ") ? (
        <Patch text={revealed(detail)} />
      ) : (
        <pre>{revealed(detail)}</pre>
      )}
    </>
  );
}

function useStillness(buttons: RefObject<HTMLElement>): boolean {
  const [still, setStill] = useState(false);
  useUntilGone((gone) => {
    let timer: ReturnType<typeof setTimeout> | undefined;
    const disturb = (): void => {
      setStill(false);
      clearTimeout(timer);
      timer = setTimeout(setStill, STILL_MS, true);
    };
    disturb();
    document.addEventListener("input", disturb, { signal: gone });
    document.addEventListener("visibilitychange", disturb, { signal: gone });
    // The buttons can move when the room above them changes, as it does when a keyboard closes.
    const place = (): number | undefined => buttons.current?.getBoundingClientRect().top;
    let last = place();
    const moves = new ResizeObserver(() => {
      if (place() !== last) disturb();
      last = place();
    });
    document.querySelectorAll(".transcript-frame").forEach((room) => moves.observe(room));
    gone.addEventListener("abort", () => {
      clearTimeout(timer);
      moves.disconnect();
    });
  }, []);
  return still;
}

function Card({ chat, asked, count }: { chat: string; asked: Approval; count: number }): VNode {
  const buttons = useRef<HTMLDivElement>(null);
  const [still, action, beganEarly] = [useStillness(buttons), useAction(), useRef(true)];
  const answer = (option: string, event: MouseEvent): void => {
    // A keyboard's or a screen reader's click has no press before it.
    if (!still || (event.detail > 0 && beganEarly.current)) return;
    const late = (error: unknown): void => {
      // Another device was first, or it has expired. The log is about to say which.
      if (!(error instanceof Refused && error.status === 409)) throw error;
    };
    action.run(() =>
      request("POST", `${chatPath(chat)}/approvals/${asked.approval}`, { option }).catch(late),
    );
  };
  return (
    <section class="card" aria-label="Approval needed">
      <h2 role="alert">
        <Icon name="shield" />
        <span>{asked.title === asked.detail ? "Run this?" : revealed(asked.title)}</span>
        {count > 1 && <small class="tag">1 of {count}</small>}
      </h2>
      <div class="card-detail" tabIndex={0}>
        <Detail chat={chat} asked={asked} />
      </div>
      <Problem error={action.error} />
      <div
        ref={buttons}
        class={asked.options.some(({ name }) => name.length > 26) ? "choices long" : "choices"}
        onPointerDown={() => (beganEarly.current = !still)}
      >
        {asked.options.map(({ id, name, kind }) => (
          <button
            type="button"
            class={kind === "allow_once" ? "button primary" : "button"}
            aria-disabled={!still || action.busy}
            onClick={(event) => answer(id, event)}
          >
            {revealed(name)}
          </button>
        ))}
      </div>
    </section>
  );
}

/** Shows the first. One that holds up no turn can be put aside. */
export function Approvals({ chat, open }: { chat: string; open: Approval[] }): VNode | null {
  const [aside, setAside] = useState(false);
  const [first] = open;
  if (!first) return null;
  const toggle = first.rule && (
    <button type="button" class="aside" onClick={() => setAside(!aside)}>
      {aside
        ? `Show ${open.length} network ${open.length > 1 ? "requests" : "request"}`
        : "Decide later"}
    </button>
  );
  return (
    <div class="dock">
      {toggle}
      {!(aside && toggle) && (
        <Card key={first.approval} chat={chat} asked={first} count={open.length} />
      )}
    </div>
  );
}
