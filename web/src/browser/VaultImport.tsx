// Imports logins into the vault from a CSV file, and reports what was left out.

import type { VNode } from "preact";
import { useState } from "preact/hooks";
import { NO_TIMEOUT, requestJson } from "../api/http";
import type { ImportedLogins } from "../api/types";
import { Sheet } from "../ui/dialogs";
import { Field, Submit } from "../ui/forms";
import { useAction } from "../ui/hooks";
import { VAULT_PATH } from "./api";

const MAX_OMISSIONS_SHOWN = 100;

/** Returns a sentence for each column and each row that was not imported. */
function listOmissions(result: ImportedLogins): string[] {
  const columns = result.unused_columns.map(({ name, rows, first_row }) => {
    const others = rows > 1 ? ` and ${rows - 1} more` : "";
    return `Not imported: “${name}”, which has data in row ${first_row}${others}.`;
  });
  const rows = result.problems.map(({ row, cause }) => `Row ${row}: ${cause}.`);
  return [...columns, ...rows];
}

function ImportReport({ result }: { result: ImportedLogins }): VNode {
  const [showsAll, setShowsAll] = useState(false);
  const omissions = listOmissions(result);
  const shown = showsAll ? omissions : omissions.slice(0, MAX_OMISSIONS_SHOWN);
  const hiddenCount = omissions.length - shown.length;
  return (
    <div class="stack" role="status">
      <p>
        {result.added} added, {result.replaced} changed, {result.unchanged} there already.
      </p>
      {result.complete && (
        <p>
          The vault has all that is in the file. The file holds passwords in the clear, so delete
          it.
        </p>
      )}
      {omissions.length > 0 && (
        <p>
          The file has data that the vault does not. Keep it somewhere safe, since it holds
          passwords in the clear.
        </p>
      )}
      {shown.map((text) => (
        <small key={text} class="wrap">
          {text}
        </small>
      ))}
      {hiddenCount > 0 && (
        <button type="button" class="button" onClick={() => setShowsAll(true)}>
          Show {hiddenCount} more
        </button>
      )}
    </div>
  );
}

export function VaultImport({ onClose }: { onClose: () => void }): VNode {
  const action = useAction();
  const [result, setResult] = useState<ImportedLogins>();
  const upload = action.submit(async (field, form) => {
    const replace = field("known") === "replace";
    const path = `${VAULT_PATH}/import?replace=${replace}`;
    const file = new FormData(form).get("file");
    setResult(await requestJson<ImportedLogins>("POST", path, file, NO_TIMEOUT));
  });
  return (
    <Sheet title="Import logins" onClose={onClose}>
      {result ? (
        <ImportReport result={result} />
      ) : (
        <form class="stack" onSubmit={upload}>
          <Field label="File" hint="A CSV export from a password manager or a browser.">
            <input name="file" type="file" required />
          </Field>
          <Field label="If the vault has another password">
            <select name="known">
              <option value="keep">Keep the vault’s</option>
              <option value="replace">Take the file’s</option>
            </select>
          </Field>
          <Submit action={action}>Import</Submit>
        </form>
      )}
    </Sheet>
  );
}
