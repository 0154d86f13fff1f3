// Takes a note, or a text wherever it stands, out of the memory and the chats. It shows what will change first.

import type { VNode } from "preact";
import { useState } from "preact/hooks";
import { UNHURRIED, call } from "../api/http";
import { revealed } from "../ui/format";
import { useAction } from "../ui/hooks";
import { Spinner } from "../ui/Icon";
import { Field, Problem, Sheet, Submit, VERBATIM } from "../ui/components";
import { type Forgotten, memoryPath } from "./api";

interface Wanted {
  paths: string[];
  texts: string[];
}

const KINDS: Record<string, string> = {
  note: "Note",
  name: "Name",
  removed_file: "Whole file",
  commits: "History",
  observations: "Observations",
  unsaved: "Unsaved work",
  clone: "Copy in sandbox",
  chat: "Chat",
  attachment: "File in a chat",
  model_steps: "What the model was told",
  approvals: "Approvals",
  automation: "Schedules and webhooks",
  calls: "Calls of tools",
  instructions: "Agent's instructions",
  guidance: "Notes on a site",
  audit_log: "Network log of sandbox",
  responses: "API responses",
  session: "Agent's session in chat",
};

function places(count: number): string {
  return count === 1 ? "1 place" : `${count} places`;
}

function forget(wanted: Wanted, dryRun: boolean): Promise<Forgotten> {
  return call<Forgotten>("POST", memoryPath("/forget"), { ...wanted, dry_run: dryRun }, UNHURRIED);
}

function Changes({ report }: { report: Forgotten }): VNode {
  const unlisted = report.things - report.changes.length;
  return (
    <div class="group">
      {report.changes.map((change) => (
        <div class="line tall">
          <span class="two-lines">
            <span class="clip">
              {KINDS[change.kind] ?? change.kind}: {revealed(change.name)}
            </span>
            <small class="snippet">
              {places(change.places)}
              {change.sample && ` · ${revealed(change.sample)}`}
            </small>
          </span>
        </div>
      ))}
      {unlisted > 0 && <div class="line">And {unlisted} more</div>}
    </div>
  );
}

function BeyondReach({ report }: { report: Forgotten }): VNode {
  return (
    <>
      <h2>Beyond reach</h2>
      <ul class="note">
        {report.beyond_reach.map((kept) => (
          <li>{revealed(kept)}</li>
        ))}
      </ul>
    </>
  );
}

export function Forget({
  path,
  onClose,
  onDone,
}: {
  path?: string;
  onClose: () => void;
  onDone: () => void;
}): VNode {
  const action = useAction();
  const [asked, setAsked] = useState<{ wanted: Wanted; report: Forgotten }>();
  const ask = async (wanted: Wanted, dryRun: boolean): Promise<void> => {
    setAsked({ wanted, report: await forget(wanted, dryRun) });
  };
  const close = (): void => {
    onClose();
    if (asked?.report.dry_run === false) onDone();
  };

  const content = (): VNode => {
    if (!asked) {
      const preview = action.submit((field) =>
        ask({ paths: path ? [path] : [], texts: field("texts").split("\n").filter(Boolean) }, true),
      );
      return (
        <form class="stack" onSubmit={preview}>
          <p>
            {path ? revealed(path) : "It"} is taken out of the memory, its history and your chats.
          </p>
          <Field
            label={path ? "Texts to forget too" : "Texts"}
            hint="One a line. Each is matched by whole words."
          >
            <textarea name="texts" rows={2} required={!path} {...VERBATIM} />
          </Field>
          <Submit action={action}>Show what will change</Submit>
        </form>
      );
    }
    const { wanted, report } = asked;
    if (!report.dry_run) {
      return (
        <>
          <p role="status">
            {places(report.places)} changed.
            {report.behind && " It goes from the mirror once that answers."}
          </p>
          <BeyondReach report={report} />
        </>
      );
    }
    return (
      <div class="stack">
        <p role="status">{places(report.places)} will change. This cannot be undone.</p>
        <Changes report={report} />
        <BeyondReach report={report} />
        <Problem error={action.error} />
        <button
          type="button"
          class="button danger"
          aria-disabled={action.busy}
          onClick={() => action.run(() => ask(wanted, false))}
        >
          {action.busy && <Spinner />}
          Forget
        </button>
      </div>
    );
  };
  return (
    <Sheet title="Forget for good" onClose={close}>
      {content()}
    </Sheet>
  );
}
