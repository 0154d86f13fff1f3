// Signs this device in, by a pairing link or a typed code.

import type { VNode } from "preact";
import { useEffect, useState } from "preact/hooks";
import { getJson, isPermanent, SESSION_PATH } from "../api/http";
import type { Session } from "../api/types";
import { redirect } from "../state/route";
import { pairDevice } from "../state/session";
import { ErrorMessage } from "../ui/components";
import { Field, NO_AUTOCORRECT, Submit } from "../ui/forms";
import { type Action, useAction } from "../ui/hooks";

/** A pairing link that was opened while the device was signed in as `currentUser`. */
interface PendingLink {
  token: string;
  currentUser: string;
}

async function fetchSessionIfSignedIn(): Promise<Session | undefined> {
  try {
    return await getJson<Session>(SESSION_PATH);
  } catch (error) {
    if (isPermanent(error)) return undefined;
    throw error;
  }
}

function AlreadySignedIn({ link, action }: { link: PendingLink; action: Action }): VNode {
  return (
    <main class="welcome stack">
      <img class="logo" src="/icon.svg" alt="" />
      <h1>Already signed in</h1>
      <p>
        This device is signed in as {link.currentUser}. Use the link only if you made it yourself,
        to change accounts.
      </p>
      <a class="button primary" href="#/">
        Stay signed in
      </a>
      <ErrorMessage error={action.error} />
      <button type="button" class="button" onClick={() => action.run(() => pairDevice(link.token))}>
        Use the link
      </button>
    </main>
  );
}

export function Pair({ token }: { token?: string }): VNode {
  const action = useAction();
  const [pendingLink, setPendingLink] = useState<PendingLink>();

  useEffect(() => {
    if (!token) return;
    // This takes the token out of the address bar and the history.
    redirect("#/pair");
    action.run(async () => {
      // A link may be anyone's, so a device that is signed in asks before it changes accounts.
      const current = await fetchSessionIfSignedIn();
      if (current) setPendingLink({ token, currentUser: current.user });
      else await pairDevice(token);
    });
  }, [token]);

  if (pendingLink) return <AlreadySignedIn link={pendingLink} action={action} />;
  return (
    <main class="welcome">
      <img class="logo" src="/icon.svg" alt="" />
      <h1>dormouse</h1>
      <p>Every agent gets its own computer.</p>
      <form class="stack" onSubmit={action.submit((field) => pairDevice(field("code")))}>
        <Field
          label="Pairing code"
          hint="Run “dormouse pair” on the server, or open Settings on a device that is signed in."
        >
          <input
            class="code-input"
            name="code"
            required
            placeholder="XXXX-XXXX"
            {...NO_AUTOCORRECT}
            autocapitalize="characters"
          />
        </Field>
        <Submit action={action}>Pair this device</Submit>
      </form>
    </main>
  );
}
