// A repository's set-up script.

import type { VNode } from "preact";
import { UNHURRIED, request } from "../api/http";
import type { NewCheckout } from "../api/types";
import { Field, VERBATIM } from "../ui/components";
import { FORGES } from "./Forges";

export interface Detail {
  default_branch: string;
  branches: string[];
  setup: string;
}

export function repositoryPath({ forge, name }: NewCheckout): string {
  return `${FORGES}/${encodeURIComponent(forge)}/repositories/${name.split("/").map(encodeURIComponent).join("/")}`;
}

export function saveScript(repository: NewCheckout, script: string): Promise<unknown> {
  return request("PUT", `${repositoryPath(repository)}/setup`, { script }, UNHURRIED);
}

export function ScriptField({ script }: { script: string }): VNode {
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
        {...VERBATIM}
      />
    </Field>
  );
}
