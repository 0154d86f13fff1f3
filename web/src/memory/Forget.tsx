// Removes a note, or a text wherever it appears, from the memory and the chats.
//
// The user says what to forget, sees the report of a dry run, and then confirms.

import type { VNode } from "preact";
import { useState } from "preact/hooks";
import { NO_TIMEOUT, requestJson } from "../api/http";
import type { ForgetReport } from "../api/types";
import { ErrorMessage } from "../ui/components";
import { Sheet } from "../ui/dialogs";
import { escapeInvisible, splitLines } from "../ui/format";
import { Field, NO_AUTOCORRECT, Submit } from "../ui/forms";
import { type Action, useAction } from "../ui/hooks";
import { Spinner } from "../ui/Icon";
import { memoryPath } from "./api";

interface Targets {
  paths: string[];
  texts: string[];
}

const KIND_LABELS: Record<string, string> = {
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

function countPlaces(count: number): string {
  return count === 1 ? "1 place" : `${count} places`;
}

function ChangeList({ report }: { report: ForgetReport }): VNode {
  const unlistedCount = report.things - report.changes.length;
  return (
    <div class="group">
      {report.changes.map((change) => (
        <div class="line tall">
          <span class="two-lines">
            <span class="clip">
              {KIND_LABELS[change.kind] ?? change.kind}: {escapeInvisible(change.name)}
            </span>
            <small class="snippet">
              {countPlaces(change.places)}
              {change.sample && ` · ${escapeInvisible(change.sample)}`}
            </small>
          </span>
        </div>
      ))}
      {unlistedCount > 0 && <div class="line">And {unlistedCount} more</div>}
    </div>
  );
}

/** Lists the copies that the server cannot remove. */
function BeyondReach({ report }: { report: ForgetReport }): VNode {
  return (
    <>
      <h2>Beyond reach</h2>
      <ul class="note">
        {report.beyond_reach.map((copy) => (
          <li>{escapeInvisible(copy)}</li>
        ))}
      </ul>
    </>
  );
}

interface TargetsFormProps {
  path?: string;
  action: Action;
  onSubmit: (targets: Targets) => Promise<void>;
}

function TargetsForm({ path, action, onSubmit }: TargetsFormProps): VNode {
  const paths = path ? [path] : [];
  const submit = action.submit((field) => onSubmit({ paths, texts: splitLines(field("texts")) }));
  return (
    <form class="stack" onSubmit={submit}>
      <p>
        {path ? escapeInvisible(path) : "It"} is taken out of the memory, its history and your
        chats.
      </p>
      <Field
        label={path ? "Texts to forget too" : "Texts"}
        hint="One a line. Each is matched by whole words."
      >
        <textarea name="texts" rows={2} required={!path} {...NO_AUTOCORRECT} />
      </Field>
      <Submit action={action}>Show what will change</Submit>
    </form>
  );
}

interface DryRunProps {
  report: ForgetReport;
  action: Action;
  onConfirm: () => Promise<void>;
}

function DryRun({ report, action, onConfirm }: DryRunProps): VNode {
  return (
    <div class="stack">
      <p role="status">{countPlaces(report.places)} will change. This cannot be undone.</p>
      <ChangeList report={report} />
      <BeyondReach report={report} />
      <ErrorMessage error={action.error} />
      <button
        type="button"
        class="button danger"
        aria-disabled={action.busy}
        onClick={() => action.run(onConfirm)}
      >
        {action.busy && <Spinner />}Forget
      </button>
    </div>
  );
}

function Result({ report }: { report: ForgetReport }): VNode {
  return (
    <>
      <p role="status">
        {countPlaces(report.places)} changed.
        {report.behind && " It goes from the mirror once that answers."}
      </p>
      <BeyondReach report={report} />
    </>
  );
}

interface ForgetProps {
  /** The note to forget. Without one, only texts are forgotten. */
  path?: string;
  onClose: () => void;
  /** Called after `onClose`, if something was forgotten. */
  onDone: () => void;
}

export function Forget({ path, onClose, onDone }: ForgetProps): VNode {
  const action = useAction();
  const [lastRun, setLastRun] = useState<{ targets: Targets; report: ForgetReport }>();

  const run = async (targets: Targets, { dryRun }: { dryRun: boolean }): Promise<void> => {
    const body = { ...targets, dry_run: dryRun };
    const report = await requestJson<ForgetReport>("POST", memoryPath("/forget"), body, NO_TIMEOUT);
    setLastRun({ targets, report });
  };
  const close = (): void => {
    onClose();
    if (lastRun && !lastRun.report.dry_run) onDone();
  };

  const renderStep = (): VNode => {
    if (!lastRun) {
      return (
        <TargetsForm
          path={path}
          action={action}
          onSubmit={(targets) => run(targets, { dryRun: true })}
        />
      );
    }
    const { targets, report } = lastRun;
    if (!report.dry_run) return <Result report={report} />;
    return (
      <DryRun report={report} action={action} onConfirm={() => run(targets, { dryRun: false })} />
    );
  };

  return (
    <Sheet title="Forget for good" onClose={close}>
      {renderStep()}
    </Sheet>
  );
}
