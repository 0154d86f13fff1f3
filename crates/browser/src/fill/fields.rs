//! Finds a page's fields, and works out what each is for. Pure.

use dormouse_api::vault::ItemKind;

use crate::page::{Document, Frame, Handle, Node};

/// What a field is for, the `autocomplete` tokens that say so, and parts of names and labels that hint at it. The first
/// that fits wins.
type Purpose = (&'static str, &'static str, &'static str);

const CARD: [Purpose; 6] = [
    (
        "cvc",
        "cc-csc",
        "cvc cvv csc securitycode cardcode verificationvalue",
    ),
    ("holder", "cc-name", "holder nameoncard cardname ccname"),
    ("expiry", "cc-exp", "mmyy expdate expirydate"),
    ("exp_month", "cc-exp-month", "month"),
    ("exp_year", "cc-exp-year", "year"),
    ("number", "cc-number", "cardnum ccnum cardno creditcard"),
];
const ADDRESS: [Purpose; 12] = [
    ("email", "email", "email"),
    ("phone", "tel tel-national", "phone mobile"),
    ("company", "organization", "company organi"),
    ("postal_code", "postal-code", "zip postal postcode"),
    ("country", "country country-name", "country"),
    ("city", "address-level2", "city town"),
    ("region", "address-level1", "state province region county"),
    ("street2", "address-line2", "address2 line2 apartment suite"),
    (
        "street",
        "street-address address-line1",
        "street address line1",
    ),
    ("first_name", "given-name", "firstname givenname"),
    ("last_name", "family-name", "lastname surname familyname"),
    ("full_name", "name", "name"),
];
const USERNAME: Purpose = (
    "username",
    "username email",
    "user email login account identifier phone",
);
const CODE: Purpose = (
    "code",
    "one-time-code",
    "otp code token 2fa mfa verif digit",
);
/// Codes of other kinds.
const NOT_CODE: &str = "zip post promo coupon discount gift country search";
const NOT_LOGIN: &str = "newsletter subscri";
const TEXT_TYPES: [&str; 7] = ["text", "email", "tel", "number", "password", "month", ""];

#[derive(Clone)]
pub struct Field<'a> {
    pub frame: &'a Frame,
    pub node: &'a Node,
    /// The text that comes last before it, which is most often its label.
    before: &'a str,
    form: Option<usize>,
}

pub type Plan<'a> = Vec<(&'static str, Field<'a>)>;

fn has_any(text: &str, parts: &str) -> bool {
    let text: String = text
        .chars()
        .take(200)
        .filter(char::is_ascii_alphanumeric)
        .collect();
    parts
        .split(' ')
        .any(|part| text.to_lowercase().contains(part))
}

/// Those that a person could type in or choose from, in the order of their frames and then of the page.
pub fn all(documents: &[Document]) -> Vec<Field<'_>> {
    let mut fields = Vec::new();
    for Document { frame, nodes, .. } in documents {
        let (mut before, mut forms) = ("", Vec::<Option<usize>>::new());
        for (at, node) in nodes.iter().enumerate() {
            let form = if node.name == "form" {
                Some(at)
            } else {
                node.parent.and_then(|parent| forms[parent])
            };
            forms.push(form);
            let takes_text = node.name == "input"
                && TEXT_TYPES.contains(&&*node.get("type").unwrap_or_default().to_lowercase());
            if node.is_text() && node.is_shown && !node.text.trim().is_empty() {
                before = node.text.trim();
            } else if (takes_text || node.name == "select")
                && node.is_shown
                && node.has_area
                && ["disabled", "readonly"]
                    .iter()
                    .all(|name| node.get(name).is_none())
            {
                fields.push(Field {
                    frame,
                    node,
                    before: std::mem::take(&mut before),
                    form,
                });
            }
        }
    }
    fields
}

pub fn purposes(kind: ItemKind) -> Vec<&'static str> {
    match kind {
        ItemKind::Login => vec!["username", "password"],
        ItemKind::Code => vec!["code"],
        ItemKind::Card => CARD.map(|purpose| purpose.0).into(),
        ItemKind::Address => ADDRESS.map(|purpose| purpose.0).into(),
    }
}

impl Field<'_> {
    pub fn handle(&self) -> Handle {
        self.frame.handle(self.node.id)
    }

    pub fn label(&self) -> &str {
        let named = ["aria-label", "placeholder", "name"]
            .map(|name| self.node.get(name).unwrap_or_default());
        [named[0], self.before, named[1], named[2]]
            .into_iter()
            .find(|label| !label.is_empty())
            .unwrap_or_default()
    }

    pub fn length(&self) -> Option<usize> {
        self.node.get("maxlength")?.trim().parse().ok()
    }

    fn is_named(&self, parts: &str) -> bool {
        ["name", "id", "placeholder", "aria-label"]
            .iter()
            .filter_map(|name| self.node.get(name))
            .any(|text| has_any(text, parts))
    }

    fn purpose(&self, all: &[Purpose]) -> Option<&'static str> {
        let declared = all
            .iter()
            .find(|purpose| purpose.1.split(' ').any(|token| self.node.completes(token)));
        let named = || all.iter().find(|purpose| self.is_named(purpose.2));
        declared
            .or_else(named)
            .or_else(|| all.iter().find(|purpose| has_any(self.before, purpose.2)))
            .map(|purpose| purpose.0)
    }

    fn is_beside(&self, other: &Self) -> bool {
        self.frame.id == other.frame.id && self.form == other.form
    }

    /// A field that would take a search or a comment must never get a code.
    pub fn may_take_code(&self) -> bool {
        let is_short = self.length().is_some_and(|length| length <= 10)
            || self.node.get("inputmode") == Some("numeric");
        let is_likely = (is_short || self.purpose(&[CODE]).is_some()) && !self.is_named(NOT_CODE);
        self.node.name == "input" && (self.node.completes(CODE.1) || is_likely)
    }
}

/// For each frame, the form that is most like one for signing in. A page may ask for only one of the two.
pub fn logins<'a>(fields: &[Field<'a>]) -> Vec<Plan<'a>> {
    let in_frame = |fields: &[Field<'a>]| {
        let is_text = |field: &&Field| field.node.name == "input" && !field.node.is_password();
        let is_username = |field: &&Field| {
            field.purpose(&[USERNAME]).is_some() || field.node.get("type") == Some("email")
        };
        // A form with two is for signing up, or for a change.
        let rank = |field: &Field| {
            let has_two = fields
                .iter()
                .filter(|other| other.node.is_password() && other.is_beside(field))
                .nth(1)
                .is_some();
            (
                !field.node.completes("current-password"),
                field.node.completes("new-password") || has_two,
            )
        };
        let passwords = fields
            .iter()
            .enumerate()
            .filter(|(_, field)| field.node.is_password())
            .take(20);
        let Some((at, password)) = passwords.min_by_key(|(_, field)| rank(field)) else {
            // A lone field for an email address is as likely to be a newsletter's.
            let is_sign_in = |field: &&Field| {
                let is_said =
                    field.node.completes("username") || field.is_named("user login identifier");
                let is_hinted = fields.len() == 1
                    || has_any(&field.frame.url, "login signin logon auth session");
                is_said
                    || (is_hinted
                        && !field.is_named(NOT_LOGIN)
                        && !has_any(field.before, NOT_LOGIN))
            };
            let named = fields
                .iter()
                .filter(is_text)
                .filter(is_username)
                .filter(is_sign_in)
                .min_by_key(|field| !field.node.completes("username"));
            return named.map(|field| vec![("username", field.clone())]);
        };
        let before = || {
            fields[..at]
                .iter()
                .rev()
                .filter(is_text)
                .filter(|field| field.is_beside(password))
        };
        let username = before()
            .find(is_username)
            .or_else(|| before().next().filter(|field| field.form.is_some()));
        Some(
            username
                .map(|field| ("username", field.clone()))
                .into_iter()
                .chain([("password", password.clone())])
                .collect(),
        )
    };
    let mut all: Vec<Plan> = fields
        .chunk_by(|a, b| a.frame.id == b.frame.id)
        .filter_map(in_frame)
        .collect();
    all.sort_by_key(|plan| plan.iter().all(|(purpose, _)| *purpose != "password"));
    all
}

/// `first`, and the boxes after it if each takes one letter.
pub fn boxes<'a>(fields: &[Field<'a>], first: &Field<'a>) -> Plan<'a> {
    let rest = fields
        .iter()
        .skip_while(|field| field.handle() != first.handle());
    let is_box = |field: &Field| field.length() == Some(1) && field.is_beside(first);
    let all: Plan = rest
        .take_while(|field| is_box(field))
        .map(|field| ("code", field.clone()))
        .collect();
    if all.is_empty() {
        vec![("code", first.clone())]
    } else {
        all
    }
}

pub fn code<'a>(fields: &[Field<'a>]) -> Plan<'a> {
    let rank = |field: &&Field| {
        (
            !field.node.completes(CODE.1),
            field.purpose(&[CODE]).is_none(),
        )
    };
    fields
        .iter()
        .filter(|field| field.may_take_code())
        .min_by_key(rank)
        .map(|first| boxes(fields, first))
        .unwrap_or_default()
}

/// The first field for each part of a card or an address.
pub fn parts<'a>(kind: ItemKind, fields: &[Field<'a>]) -> Plan<'a> {
    let mut plan = Plan::new();
    for field in fields {
        let of_card = field.purpose(&CARD).or_else(|| {
            (field.is_named("exp") || has_any(field.before, "expir")).then_some("expiry")
        });
        let purpose = match kind {
            ItemKind::Card => of_card,
            _ => field.purpose(&ADDRESS).filter(|_| {
                of_card.is_none() && !field.node.is_password() && !field.is_named("username")
            }),
        };
        plan.extend(
            purpose
                .filter(|purpose| plan.iter().all(|had| had.0 != *purpose))
                .map(|purpose| (purpose, field.clone())),
        );
    }
    plan
}
