// Signing in, by a link or a code.

import type { VNode } from "preact";
import { useEffect, useState } from "preact/hooks";
import { get, isFinal, SESSION_PATH } from "../api/http";
import type { Session } from "../api/types";
import { redirect } from "../state/route";
import { pair } from "../state/session";
import { useAction } from "../ui/hooks";
import { Field, Problem, Submit, VERBATIM } from "../ui/components";

export function Pair({ token }: { token?: string }): VNode {
  const action = useAction();
  const [other, setOther] = useState<{ token: string; user: string }>();
  // A link may be anyone's, so it signs no device out of its account unasked.
  useEffect(() => {
    if (!token) return;
    redirect("#/pair");
    action.run(async () => {
      const now = await get<Session>(SESSION_PATH).catch((error: unknown) =>
        isFinal(error) ? undefined : Promise.reject(error),
      );
      return now ? setOther({ token, user: now.user }) : pair(token);
    });
  }, [token]);
  if (other) {
    return (
      <main class="welcome stack">
        <img class="logo" src="/icon.svg" alt="" />
        <h1>Already signed in</h1>
        <p>
          This device is signed in as {other.user}. Use the link only if you made it yourself, to
          change accounts.
        </p>
        <a class="button primary" href="#/">
          Stay signed in
        </a>
        <Problem error={action.error} />
        <button type="button" class="button" onClick={() => action.run(() => pair(other.token))}>
          Use the link
        </button>
      </main>
    );
  }
  return (
    <main class="welcome">
      <img class="logo" src="/icon.svg" alt="" />
      <h1>dormouse</h1>
      <p>Every agent gets its own computer.</p>
      <form class="stack" onSubmit={action.submit((field) => pair(field("code")))}>
        <Field
          label="Pairing code"
          hint="Run “dormouse pair” on the server, or open Settings on a device that is signed in."
        >
          <input
            class="code-input"
            name="code"
            required
            placeholder="XXXX-XXXX"
            {...VERBATIM}
            autocapitalize="characters"
          />
        </Field>
        <Submit action={action}>Pair this device</Submit>
      </form>
    </main>
  );
}
