// The settings for browsers: those that are open, their profiles, and the sites agents may use.

import type { VNode } from "preact";
import { useState } from "preact/hooks";
import { AGENTS_PATH, getJson, NO_TIMEOUT, request, requestJson } from "../api/http";
import type { Agent, Lease, Profile, SiteGrant } from "../api/types";
import { navigate } from "../state/route";
import { Await, DangerButton, ErrorMessage, TopBar } from "../ui/components";
import { Confirm, Sheet } from "../ui/dialogs";
import { Field, NO_AUTOCORRECT, Submit } from "../ui/forms";
import { useAction, useLoad } from "../ui/hooks";
import { Icon } from "../ui/Icon";
import { ActionRow, ItemRow, TwoLines } from "../ui/rows";
import { GRANTS_PATH, LEASES_PATH, PROFILES_PATH } from "./api";

/** How many seconds to wait in line for a browser. */
const LEASE_WAIT_SECONDS = 10;

interface ProfileSheetProps {
  /** A profile with no name is a new one. */
  profile: Partial<Profile>;
  onClose: () => void;
}

function ProfileSheet({ profile: { name, sites }, onClose }: ProfileSheetProps): VNode {
  const action = useAction();
  const [isDeleting, setDeleting] = useState(false);

  if (name && isDeleting) {
    const path = `${PROFILES_PATH}/${encodeURIComponent(name)}`;
    return (
      <Confirm
        title={`Delete ${name}?`}
        verb="Delete"
        onConfirm={() => request("DELETE", path)}
        onClose={onClose}
      >
        Its next browser is signed in nowhere.
      </Confirm>
    );
  }

  const openBrowser = action.submit(async (field) => {
    const body = { profile: name ?? field("profile"), mode: "write", timeout: LEASE_WAIT_SECONDS };
    const lease = await requestJson<Lease>("POST", LEASES_PATH, body, NO_TIMEOUT);
    navigate(`#/live/${lease.lease_id}`);
  });
  const cookies = sites?.length ? `It has cookies of ${sites.join(", ")}.` : "It has no cookies.";
  return (
    <Sheet title={name ?? "Sign in yourself"} onClose={onClose}>
      <form class="stack" onSubmit={openBrowser}>
        {name ? (
          <p class="wrap">{cookies}</p>
        ) : (
          <Field label="Profile" hint="The first browser takes a few minutes to prepare.">
            <input name="profile" required defaultValue="default" {...NO_AUTOCORRECT} />
          </Field>
        )}
        <Submit action={action}>Open a browser</Submit>
      </form>
      {name && <DangerButton onClick={() => setDeleting(true)}>Delete profile</DangerButton>}
    </Sheet>
  );
}

function Profiles(): VNode {
  const profiles = useLoad(() => getJson<Profile[]>(PROFILES_PATH), []);
  const [selected, setSelected] = useState<Partial<Profile>>();
  const close = (): void => {
    setSelected(undefined);
    profiles.reload();
  };
  return (
    <div class="group">
      {profiles.value?.map((profile) => (
        <ItemRow
          title={profile.name}
          detail={profile.sites.join(", ")}
          onClick={() => setSelected(profile)}
        />
      ))}
      <ActionRow icon="globe" onClick={() => setSelected({})}>
        Sign in yourself
      </ActionRow>
      <ErrorMessage error={profiles.error} />
      {selected && <ProfileSheet profile={selected} onClose={close} />}
    </div>
  );
}

function NewGrant({ onClose }: { onClose: () => void }): VNode {
  const action = useAction();
  const agents = useLoad(() => getJson<Agent[]>(AGENTS_PATH), []);
  const save = action.submit(async (field) => {
    const grant = { agent: field("agent"), site: field("site"), access: field("access") };
    await request("PUT", GRANTS_PATH, grant);
    onClose();
  });
  return (
    <Sheet title="New grant" onClose={onClose}>
      <Await on={agents}>
        {(loaded) => (
          <form class="stack" onSubmit={save}>
            <Field label="Agent">
              <select name="agent">
                {loaded.map(({ name }) => (
                  <option>{name}</option>
                ))}
                <option value="*">Every agent</option>
              </select>
            </Field>
            <Field
              label="Site"
              hint="With all that is under it. * is any site. The narrowest grant decides."
            >
              <input name="site" required placeholder="shop.example" {...NO_AUTOCORRECT} />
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

interface GrantRowProps {
  grant: SiteGrant;
  /** Called with the new access, or with null to remove the grant. */
  onChange: (access: string | null) => void;
}

function GrantRow({ grant, onChange }: GrantRowProps): VNode {
  const site = grant.site === "*" ? "Any site" : grant.site;
  const agent = grant.agent === "*" ? "Every agent" : grant.agent;
  return (
    <label class="line tall">
      <TwoLines title={site} detail={agent} />
      <select
        class="verdict"
        value={grant.access ?? ""}
        onChange={(event) => onChange(event.currentTarget.value || null)}
      >
        <option value="read">Read</option>
        <option value="act">Act</option>
        <option value="">Remove</option>
      </select>
    </label>
  );
}

function Grants(): VNode {
  const grants = useLoad(() => getJson<SiteGrant[]>(GRANTS_PATH), []);
  const action = useAction();
  const [isAdding, setAdding] = useState(false);

  const setAccess = (grant: SiteGrant, access: string | null): void =>
    action.run(() => request("PUT", GRANTS_PATH, { ...grant, access }).finally(grants.reload));
  const close = (): void => {
    setAdding(false);
    grants.reload();
  };

  return (
    <>
      <div class="group">
        {grants.value?.map((grant) => (
          <GrantRow
            key={`${grant.agent} ${grant.site}`}
            grant={grant}
            onChange={(access) => setAccess(grant, access)}
          />
        ))}
        <ActionRow icon="plus" onClick={() => setAdding(true)}>
          New grant
        </ActionRow>
      </div>
      <ErrorMessage error={action.error ?? grants.error} />
      {isAdding && <NewGrant onClose={close} />}
    </>
  );
}

function LeaseRow({ lease }: { lease: Lease }): VNode {
  const holder = lease.agent ?? "You";
  const mode = lease.writable ? "keeps new logins" : "keeps nothing";
  return (
    <a class="line tall" href={`#/live/${lease.lease_id}`}>
      <TwoLines title={lease.profile} detail={`${holder} · ${mode}`} />
      <Icon name="next" />
    </a>
  );
}

export function Browsers(): VNode {
  const { value: leases = [] } = useLoad(() => getJson<Lease[]>(LEASES_PATH), []);
  return (
    <>
      <TopBar title="Browsers" back="#/settings" />
      <div class="page">
        {leases.length > 0 && <h2>Open now</h2>}
        <div class="group">
          {leases.map((lease) => (
            <LeaseRow lease={lease} />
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
