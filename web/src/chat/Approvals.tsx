// The cards that ask for the owner's approval.
//
// A card can appear at any moment, under a thumb that is on its way to something else. So its
// buttons are disabled until it has stood still for a while with nobody typing, a press counts only
// if it began after that, and the card never takes the focus.

import type { RefObject, VNode } from "preact";
import { useRef, useState } from "preact/hooks";
import { chatPath, hasStatus, request } from "../api/http";
import type { Approval } from "../api/types";
import { Patch } from "../ui/Code";
import { ErrorMessage } from "../ui/components";
import { escapeInvisible } from "../ui/format";
import { useAbortableEffect, useAction } from "../ui/hooks";
import { Icon } from "../ui/Icon";

const STILL_MS = 1000;
/** If any option's label is longer than this, the buttons get the layout for long labels. */
const MAX_SHORT_LABEL = 26;

interface DetailProps {
  chatId: string;
  approval: Approval;
}

/** Shows what exactly would be done: a command, a patch, or a picture of a page. */
export function ApprovalDetail({ chatId, approval }: DetailProps): VNode | null {
  const { detail, rule, image } = approval;
  if (!detail) return null;
  if (rule) return <p>{detail}</p>;

  const imageUrl = image && `${chatPath(chatId)}/files/${image}?name=page.jpg`;
  const text = escapeInvisible(detail);
  const isPatch = detail.startsWith("--- ");
  return (
    <>
      {imageUrl && (
        <a href={imageUrl} target="_blank" class="evidence">
          <img class="evidence" src={imageUrl} alt="The page as it is now" />
        </a>
      )}
      {isPatch ? <Patch text={text} /> : <pre>{text}</pre>}
    </>
  );
}

/** Whether `STILL_MS` have passed in which the buttons did not move and nobody typed. */
function useIsStill(buttons: RefObject<HTMLElement>): boolean {
  const [isStill, setStill] = useState(false);
  useAbortableEffect((stop) => {
    let timer: number | undefined;
    const restartTimer = (): void => {
      setStill(false);
      clearTimeout(timer);
      timer = setTimeout(() => setStill(true), STILL_MS);
    };
    restartTimer();
    document.addEventListener("input", restartTimer, { signal: stop });
    document.addEventListener("visibilitychange", restartTimer, { signal: stop });

    // The buttons can move when the transcript above them is resized, as when a keyboard closes.
    const measureTop = (): number | undefined => buttons.current?.getBoundingClientRect().top;
    let lastTop = measureTop();
    const observer = new ResizeObserver(() => {
      const top = measureTop();
      if (top !== lastTop) restartTimer();
      lastTop = top;
    });
    for (const frame of document.querySelectorAll(".transcript-frame")) observer.observe(frame);

    stop.addEventListener("abort", () => {
      clearTimeout(timer);
      observer.disconnect();
    });
  }, []);
  return isStill;
}

async function sendAnswer(chatId: string, approvalId: string, option: string): Promise<void> {
  try {
    await request("POST", `${chatPath(chatId)}/approvals/${approvalId}`, { option });
  } catch (error) {
    // 409 means that another device was first, or the approval has expired. The log will say which.
    if (!hasStatus(error, 409)) throw error;
  }
}

interface CardProps extends DetailProps {
  pendingCount: number;
}

function ApprovalCard({ chatId, approval, pendingCount }: CardProps): VNode {
  const buttons = useRef<HTMLDivElement>(null);
  const isStill = useIsStill(buttons);
  const action = useAction();
  const pressBeganEarly = useRef(true);

  const notePress = (): void => {
    pressBeganEarly.current = !isStill;
  };
  const answer = (option: string, event: MouseEvent): void => {
    // A keyboard's or a screen reader's click has no press before it.
    const hadPress = event.detail > 0;
    if (!isStill || (hadPress && pressBeganEarly.current)) return;
    action.run(() => sendAnswer(chatId, approval.approval, option));
  };

  const title = approval.title === approval.detail ? "Run this?" : escapeInvisible(approval.title);
  const hasLongLabel = approval.options.some(({ name }) => name.length > MAX_SHORT_LABEL);
  return (
    <section class="card" aria-label="Approval needed">
      <h2 role="alert">
        <Icon name="shield" />
        <span>{title}</span>
        {pendingCount > 1 && <small class="tag">1 of {pendingCount}</small>}
      </h2>
      <div class="card-detail" tabIndex={0}>
        <ApprovalDetail chatId={chatId} approval={approval} />
      </div>
      <ErrorMessage error={action.error} />
      <div
        ref={buttons}
        class={hasLongLabel ? "choices long" : "choices"}
        onPointerDown={notePress}
      >
        {approval.options.map(({ id, name, kind }) => (
          <button
            type="button"
            class={kind === "allow_once" ? "button primary" : "button"}
            aria-disabled={!isStill || action.busy}
            onClick={(event) => answer(id, event)}
          >
            {escapeInvisible(name)}
          </button>
        ))}
      </div>
    </section>
  );
}

interface ApprovalsProps {
  chatId: string;
  pending: Approval[];
}

/** Shows the first pending approval. A network request holds up no turn, so it can be put off. */
export function Approvals({ chatId, pending }: ApprovalsProps): VNode | null {
  const [isPostponed, setPostponed] = useState(false);
  const [first] = pending;
  if (!first) return null;

  const canPostpone = Boolean(first.rule);
  const isHidden = canPostpone && isPostponed;
  const noun = pending.length > 1 ? "requests" : "request";
  return (
    <div class="dock">
      {canPostpone && (
        <button type="button" class="aside" onClick={() => setPostponed(!isPostponed)}>
          {isPostponed ? `Show ${pending.length} network ${noun}` : "Decide later"}
        </button>
      )}
      {!isHidden && (
        <ApprovalCard
          key={first.approval}
          chatId={chatId}
          approval={first}
          pendingCount={pending.length}
        />
      )}
    </div>
  );
}
