// Leases, profiles, and which sites each agent may use.

import type { VNode } from "preact";
import { useState } from "preact/hooks";
import { UNHURRIED, call, get, request } from "../api/http";
import type { Agent } from "../api/types";
import { go } from "../state/route";
import { useAction, useLoad } from "../ui/hooks";
import { Icon } from "../ui/Icon";
import { Await, Bar, Confirm, Field, Problem, Sheet, Submit, VERBATIM } from "../ui/components";
import { type Grant, LEASES, type Lease, type Profile } from "./api";

const PROFILES = "/api/v1/browser/profiles";
const GRANTS = "/api/v1/browser/grants";

function Open({
  profile: { name, sites },
  onClose,
}: {
  profile: Partial<Profile>;
  onClose: () => void;
}): VNode {
  const [action, [deleting, setDeleting]] = [useAction(), useState(false)];
  if (name && deleting) {
    const work = (): Promise<unknown> =>
      request("DELETE", `${PROFILES}/${encodeURIComponent(name)}`);
    return (
      <Confirm title={`Delete ${name}?`} verb="Delete" work={work} onClose={onClose}>
        Its next browser is signed in nowhere.
      </Confirm>
    );
  }
  const open = action.submit(async (field) => {
    const wanted = { profile: name ?? field("profile"), mode: "write", timeout: 10 };
    go(`#/live/${(await call<Lease>("POST", LEASES, wanted, UNHURRIED)).lease_id}`);
  });
  return (
    <Sheet title={name ?? "Sign in yourself"} onClose={onClose}>
      <form class="stack" onSubmit={open}>
        {name ? (
          <p class="wrap">
            {sites?.length ? `It has cookies of ${sites.join(", ")}.` : "It has no cookies."}
          </p>
        ) : (
          <Field label="Profile" hint="The first browser takes a few minutes to prepare.">
            <input name="profile" required defaultValue="default" {...VERBATIM} />
          </Field>
        )}
        <Submit action={action}>Open a browser</Submit>
      </form>
      {name && (
        <button type="button" class="button danger-text" onClick={() => setDeleting(true)}>
          Delete profile
        </button>
      )}
    </Sheet>
  );
}

function Profiles(): VNode {
  const [profiles, [open, setOpen]] = [
    useLoad(() => get<Profile[]>(PROFILES), []),
    useState<Partial<Profile>>(),
  ];
  const close = (): void => {
    setOpen(undefined);
    profiles.reload();
  };
  return (
    <div class="group">
      {profiles.value?.map((profile) => (
        <button type="button" class="line tall" onClick={() => setOpen(profile)}>
          <span class="two-lines">
            <span class="clip">{profile.name}</span>
            <small class="clip">{profile.sites.join(", ")}</small>
          </span>
          <Icon name="next" />
        </button>
      ))}
      <button type="button" class="line action" onClick={() => setOpen({})}>
        <Icon name="globe" />
        Sign in yourself
      </button>
      <Problem error={profiles.error} />
      {open && <Open profile={open} onClose={close} />}
    </div>
  );
}

function NewGrant({ onClose }: { onClose: () => void }): VNode {
  const [action, agents] = [useAction(), useLoad(() => get<Agent[]>("/api/v1/agents"), [])];
  const save = action.submit((field) =>
    request("PUT", GRANTS, {
      agent: field("agent"),
      site: field("site"),
      access: field("access"),
    }).then(onClose),
  );
  return (
    <Sheet title="New grant" onClose={onClose}>
      <Await on={agents}>
        {(all) => (
          <form class="stack" onSubmit={save}>
            <Field label="Agent">
              <select name="agent">
                {all.map(({ name }) => (
                  <option>{name}</option>
                ))}
                <option value="*">Every agent</option>
              </select>
            </Field>
            <Field
              label="Site"
              hint="With all that is under it. * is any site. The narrowest grant decides."
            >
              <input name="site" required placeholder="shop.example" {...VERBATIM} />
            </Field>
            <Field
              label="It may"
              hint="To act is to click, type and sign in as you. A card still asks."
            >
              <select name="access">
                <option value="read">Read</option>
                <option value="act">Read and act</option>
              </select>
            </Field>
            <Submit action={action}>Save</Submit>
          </form>
        )}
      </Await>
    </Sheet>
  );
}

function Grants(): VNode {
  const [grants, action, [adding, setAdding]] = [
    useLoad(() => get<Grant[]>(GRANTS), []),
    useAction(),
    useState(false),
  ];
  const change = (grant: Grant, access: string): void =>
    action.run(() =>
      request("PUT", GRANTS, { ...grant, access: access || null }).finally(grants.reload),
    );
  const close = (): void => {
    setAdding(false);
    grants.reload();
  };
  return (
    <>
      <div class="group">
        {grants.value?.map((grant) => (
          <label key={`${grant.agent} ${grant.site}`} class="line tall">
            <span class="two-lines">
              <span class="clip">{grant.site === "*" ? "Any site" : grant.site}</span>
              <small class="clip">{grant.agent === "*" ? "Every agent" : grant.agent}</small>
            </span>
            <select
              class="verdict"
              value={grant.access ?? ""}
              onChange={(event) => change(grant, event.currentTarget.value)}
            >
              <option value="read">Read</option>
              <option value="act">Act</option>
              <option value="">Remove</option>
            </select>
          </label>
        ))}
        <button type="button" class="line action" onClick={() => setAdding(true)}>
          <Icon name="plus" />
          New grant
        </button>
      </div>
      <Problem error={action.error ?? grants.error} />
      {adding && <NewGrant onClose={close} />}
    </>
  );
}

export function Browsers(): VNode {
  const leases = useLoad(() => get<Lease[]>(LEASES), []).value ?? [];
  return (
    <>
      <Bar title="Browsers" back="#/settings" />
      <div class="page">
        {leases.length > 0 && <h2>Open now</h2>}
        <div class="group">
          {leases.map(({ lease_id, profile, agent, writable }) => (
            <a class="line tall" href={`#/live/${lease_id}`}>
              <span class="two-lines">
                <span class="clip">{profile}</span>
                <small class="clip">
                  {agent ?? "You"} · {writable ? "keeps new logins" : "keeps nothing"}
                </small>
              </span>
              <Icon name="next" />
            </a>
          ))}
        </div>
        <h2>Profiles</h2>
        <Profiles />
        <h2>Sites that agents may use without asking</h2>
        <Grants />
      </div>
    </>
  );
}
