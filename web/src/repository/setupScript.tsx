// Edits and saves a repository's set-up script.

import type { VNode } from "preact";
import { NO_TIMEOUT, request } from "../api/http";
import type { NewCheckout } from "../api/types";
import { Field, NO_AUTOCORRECT } from "../ui/forms";
import { repositoryPath } from "./api";

export function saveSetupScript(repository: NewCheckout, script: string): Promise<unknown> {
  return request("PUT", `${repositoryPath(repository)}/setup`, { script }, NO_TIMEOUT);
}

export function SetupScriptField({ script }: { script: string }): VNode {
  return (
    <Field
      label="Set-up script"
      hint="It runs once, in the first clone. Later chats start from what it leaves."
    >
      <textarea
        class="script"
        name="script"
        rows={3}
        defaultValue={script}
        placeholder="npm ci"
        {...NO_AUTOCORRECT}
      />
    </Field>
  );
}
