//! Finds a page's fields, and works out what each is for. No I/O.

use dormouse_api::vault::ItemKind;

use crate::page::{Document, Frame, Node, NodeHandle};

/// How to recognize the fields for one purpose. Its lists are separated by spaces.
struct Rule {
    purpose: &'static str,
    /// The `autocomplete` tokens that declare the purpose.
    tokens: &'static str,
    /// The parts of names and labels that hint at the purpose.
    hints: &'static str,
}

const fn rule(purpose: &'static str, tokens: &'static str, hints: &'static str) -> Rule {
    Rule {
        purpose,
        tokens,
        hints,
    }
}

/// The parts of a card. The first rule that fits wins.
const CARD: [Rule; 6] = [
    rule(
        "cvc",
        "cc-csc",
        "cvc cvv csc securitycode cardcode verificationvalue",
    ),
    rule("holder", "cc-name", "holder nameoncard cardname ccname"),
    rule("expiry", "cc-exp", "mmyy expdate expirydate"),
    rule("exp_month", "cc-exp-month", "month"),
    rule("exp_year", "cc-exp-year", "year"),
    rule("number", "cc-number", "cardnum ccnum cardno creditcard"),
];
/// The parts of an address. The first rule that fits wins.
const ADDRESS: [Rule; 12] = [
    rule("email", "email", "email"),
    rule("phone", "tel tel-national", "phone mobile"),
    rule("company", "organization", "company organi"),
    rule("postal_code", "postal-code", "zip postal postcode"),
    rule("country", "country country-name", "country"),
    rule("city", "address-level2", "city town"),
    rule("region", "address-level1", "state province region county"),
    rule("street2", "address-line2", "address2 line2 apartment suite"),
    rule(
        "street",
        "street-address address-line1",
        "street address line1",
    ),
    rule("first_name", "given-name", "firstname givenname"),
    rule("last_name", "family-name", "lastname surname familyname"),
    rule("full_name", "name", "name"),
];
const USERNAME: Rule = rule(
    "username",
    "username email",
    "user email login account identifier phone",
);
const CODE: Rule = rule(
    "code",
    "one-time-code",
    "otp code token 2fa mfa verif digit",
);

/// Hints at codes that are not one-time codes.
const OTHER_CODE_HINTS: &str = "zip post promo coupon discount gift country search";
const NEWSLETTER_HINTS: &str = "newsletter subscri";
const SIGN_IN_URL_HINTS: &str = "login signin logon auth session";
/// The values of an input's `type` that take text. The last is for an input that has none.
const TEXT_TYPES: [&str; 7] = ["text", "email", "tel", "number", "password", "month", ""];
/// How much of a name or a label is searched for hints.
const MAX_HINT_CHARS: usize = 200;
const MAX_CODE_LENGTH: usize = 10;
/// How many of a frame's password fields are weighed.
const MAX_PASSWORD_FIELDS: usize = 20;

/// A field that a person could type in or choose from.
#[derive(Clone)]
pub struct Field<'a> {
    pub frame: &'a Frame,
    pub node: &'a Node,
    /// The last text before the field, which is most often its label.
    text_before: &'a str,
    /// The index of the `<form>` around the field.
    form: Option<usize>,
}

/// A field, and the part of an item that goes into it.
pub struct Slot<'a> {
    pub purpose: &'static str,
    pub field: Field<'a>,
}

/// The fields that are filled together.
pub type Plan<'a> = Vec<Slot<'a>>;

impl<'a> Slot<'a> {
    pub fn new(purpose: &'static str, field: &Field<'a>) -> Self {
        Self {
            purpose,
            field: field.clone(),
        }
    }
}

/// Finds all fields, in the order of their frames and then of the page.
pub fn find_all(documents: &[Document]) -> Vec<Field<'_>> {
    documents.iter().flat_map(fields_in).collect()
}

fn fields_in(document: &Document) -> Vec<Field<'_>> {
    let mut fields = Vec::new();
    let mut last_text = "";
    let mut form_of_node: Vec<Option<usize>> = Vec::new();
    for (index, node) in document.nodes.iter().enumerate() {
        let form = if node.name == "form" {
            Some(index)
        } else {
            node.parent.and_then(|parent| form_of_node[parent])
        };
        form_of_node.push(form);

        if node.is_visible_text() && !node.text.trim().is_empty() {
            last_text = node.text.trim();
        } else if is_fillable(node) {
            fields.push(Field {
                frame: &document.frame,
                node,
                text_before: std::mem::take(&mut last_text),
                form,
            });
        }
    }
    fields
}

fn is_fillable(node: &Node) -> bool {
    let is_field = is_text_input(node) || node.name == "select";
    let is_locked = node.attribute("disabled").is_some() || node.attribute("readonly").is_some();
    is_field && node.is_visible && node.has_area && !is_locked
}

fn is_text_input(node: &Node) -> bool {
    let kind = node.attribute("type").unwrap_or_default();
    node.is_input() && TEXT_TYPES.contains(&kind.to_lowercase().as_str())
}

/// Whether a text has one of the hints in it, whatever its case and its punctuation.
fn has_hint(text: &str, hints: &str) -> bool {
    let letters: String = text
        .chars()
        .take(MAX_HINT_CHARS)
        .filter(char::is_ascii_alphanumeric)
        .map(|letter| letter.to_ascii_lowercase())
        .collect();
    hints.split(' ').any(|hint| letters.contains(hint))
}

/// The purposes that an agent may name for an item of this kind.
pub fn purposes(kind: ItemKind) -> Vec<&'static str> {
    match kind {
        ItemKind::Login => vec!["username", "password"],
        ItemKind::Code => vec!["code"],
        ItemKind::Card => CARD.map(|rule| rule.purpose).into(),
        ItemKind::Address => ADDRESS.map(|rule| rule.purpose).into(),
    }
}

impl Field<'_> {
    pub fn handle(&self) -> NodeHandle {
        self.frame.handle(self.node.id)
    }

    /// What a person would call the field.
    pub fn label(&self) -> &str {
        let candidates = [
            self.attribute("aria-label"),
            self.text_before,
            self.attribute("placeholder"),
            self.attribute("name"),
        ];
        candidates
            .into_iter()
            .find(|label| !label.is_empty())
            .unwrap_or_default()
    }

    /// Whether an agent may have this part of an item put into the field.
    pub fn may_take(&self, purpose: &str) -> bool {
        match purpose {
            "password" => self.node.is_password(),
            "code" => self.may_take_code(),
            _ => true,
        }
    }

    /// A field that would take a search or a comment must never get a code.
    fn may_take_code(&self) -> bool {
        if !self.node.is_input() {
            return false;
        }
        if self.declares(&CODE) {
            return true;
        }
        let is_short = self
            .max_length()
            .is_some_and(|length| length <= MAX_CODE_LENGTH);
        let is_numeric = self.attribute("inputmode") == "numeric";
        (is_short || is_numeric || self.fits(CODE)) && !self.is_named(OTHER_CODE_HINTS)
    }

    /// The value of an attribute, which is empty if the field lacks it.
    fn attribute(&self, name: &str) -> &str {
        self.node.attribute(name).unwrap_or_default()
    }

    fn max_length(&self) -> Option<usize> {
        self.attribute("maxlength").trim().parse().ok()
    }

    /// Whether one of the attributes that name the field has one of the hints in it.
    fn is_named(&self, hints: &str) -> bool {
        ["name", "id", "placeholder", "aria-label"]
            .into_iter()
            .any(|name| has_hint(self.attribute(name), hints))
    }

    fn declares(&self, rule: &Rule) -> bool {
        rule.tokens
            .split(' ')
            .any(|token| self.node.has_autocomplete(token))
    }

    /// Finds the field's purpose by its `autocomplete`, or else by its name, or else by its label.
    fn purpose(&self, rules: &[Rule]) -> Option<&'static str> {
        let rule = rules
            .iter()
            .find(|rule| self.declares(rule))
            .or_else(|| rules.iter().find(|rule| self.is_named(rule.hints)))
            .or_else(|| {
                rules
                    .iter()
                    .find(|rule| has_hint(self.text_before, rule.hints))
            })?;
        Some(rule.purpose)
    }

    fn fits(&self, rule: Rule) -> bool {
        self.purpose(&[rule]).is_some()
    }

    fn is_in_form_of(&self, other: &Field<'_>) -> bool {
        self.frame.id == other.frame.id && self.form == other.form
    }

    fn is_plain_input(&self) -> bool {
        self.node.is_input() && !self.node.is_password()
    }

    fn looks_like_username(&self) -> bool {
        self.fits(USERNAME) || self.attribute("type") == "email"
    }

    fn card_purpose(&self) -> Option<&'static str> {
        if let Some(purpose) = self.purpose(&CARD) {
            return Some(purpose);
        }
        let is_expiry = self.is_named("exp") || has_hint(self.text_before, "expir");
        is_expiry.then_some("expiry")
    }

    fn address_purpose(&self) -> Option<&'static str> {
        if self.card_purpose().is_some() || self.node.is_password() || self.is_named("username") {
            return None;
        }
        self.purpose(&ADDRESS)
    }
}

/// Guesses the forms for an item of this kind, the likeliest first. None of them is empty.
pub fn guess_plans<'a>(kind: ItemKind, fields: &[Field<'a>]) -> Vec<Plan<'a>> {
    let mut plans = match kind {
        ItemKind::Login => login_plans(fields),
        ItemKind::Code => vec![code_plan(fields)],
        ItemKind::Card => vec![first_for_each_purpose(fields, Field::card_purpose)],
        ItemKind::Address => vec![first_for_each_purpose(fields, Field::address_purpose)],
    };
    plans.retain(|plan| !plan.is_empty());
    plans
}

/// For each frame, the form that is most like one for signing in. Those with a password come first.
fn login_plans<'a>(fields: &[Field<'a>]) -> Vec<Plan<'a>> {
    let by_frame = fields.chunk_by(|a, b| a.frame.id == b.frame.id);
    let mut plans: Vec<Plan<'a>> = by_frame.map(login_plan).collect();
    plans.sort_by_key(|plan| plan.iter().all(|slot| slot.purpose != "password"));
    plans
}

/// Plans a sign-in in one frame. A page may ask for only the user name, or only the password.
fn login_plan<'a>(fields: &[Field<'a>]) -> Plan<'a> {
    let mut plan = Plan::new();
    let Some(index) = likeliest_password(fields) else {
        if let Some(username) = lone_username(fields) {
            plan.push(Slot::new("username", username));
        }
        return plan;
    };

    let password = &fields[index];
    if let Some(username) = username_before(password, &fields[..index]) {
        plan.push(Slot::new("username", username));
    }
    plan.push(Slot::new("password", password));
    plan
}

/// The index of the password field that is likeliest to be for signing in.
fn likeliest_password(fields: &[Field<'_>]) -> Option<usize> {
    (0..fields.len())
        .filter(|&index| fields[index].node.is_password())
        .take(MAX_PASSWORD_FIELDS)
        .min_by_key(|&index| {
            let field = &fields[index];
            let is_declared = field.node.has_autocomplete("current-password");
            (!is_declared, is_new_password(field, fields))
        })
}

/// Whether a password field is for signing up or for a change, as in a form that has two.
fn is_new_password(field: &Field<'_>, fields: &[Field<'_>]) -> bool {
    let passwords_in_form = fields
        .iter()
        .filter(|other| other.node.is_password() && other.is_in_form_of(field))
        .take(2)
        .count();
    field.node.has_autocomplete("new-password") || passwords_in_form == 2
}

/// Finds the user name that goes with a password, among the fields that come before it.
fn username_before<'f, 'a>(password: &Field<'a>, before: &'f [Field<'a>]) -> Option<&'f Field<'a>> {
    let candidates: Vec<&Field<'a>> = before
        .iter()
        .rev()
        .filter(|field| field.is_plain_input() && field.is_in_form_of(password))
        .collect();
    if let Some(&field) = candidates.iter().find(|field| field.looks_like_username()) {
        return Some(field);
    }
    // Outside a form, the nearest field may have nothing to do with the password.
    let nearest = *candidates.first()?;
    nearest.form.is_some().then_some(nearest)
}

/// Finds the user name on a page that asks for the password later.
fn lone_username<'f, 'a>(fields: &'f [Field<'a>]) -> Option<&'f Field<'a>> {
    let is_only_field = fields.len() == 1;
    fields
        .iter()
        .filter(|field| field.is_plain_input() && field.looks_like_username())
        .filter(|field| is_for_signing_in(field, is_only_field))
        .min_by_key(|field| !field.node.has_autocomplete("username"))
}

/// Tells a sign-in's field for an email address from a newsletter's, which is just as common.
fn is_for_signing_in(field: &Field<'_>, is_only_field: bool) -> bool {
    if field.node.has_autocomplete("username") || field.is_named("user login identifier") {
        return true;
    }
    let is_likely = is_only_field || has_hint(&field.frame.url, SIGN_IN_URL_HINTS);
    let is_newsletter =
        field.is_named(NEWSLETTER_HINTS) || has_hint(field.text_before, NEWSLETTER_HINTS);
    is_likely && !is_newsletter
}

fn code_plan<'a>(fields: &[Field<'a>]) -> Plan<'a> {
    let likeliest = fields
        .iter()
        .filter(|field| field.may_take_code())
        .min_by_key(|field| (!field.declares(&CODE), !field.fits(CODE)));
    match likeliest {
        Some(first) => code_boxes(fields, first),
        None => Plan::new(),
    }
}

/// Plans a code for `first`, and for the boxes after it if each of them takes one letter.
pub fn code_boxes<'a>(fields: &[Field<'a>], first: &Field<'a>) -> Plan<'a> {
    let first_handle = first.handle();
    let boxes: Plan<'a> = fields
        .iter()
        .skip_while(|field| field.handle() != first_handle)
        .take_while(|field| field.max_length() == Some(1) && field.is_in_form_of(first))
        .map(|field| Slot::new("code", field))
        .collect();
    if boxes.is_empty() {
        return vec![Slot::new("code", first)];
    }
    boxes
}

fn first_for_each_purpose<'a>(
    fields: &[Field<'a>],
    purpose_of: fn(&Field<'a>) -> Option<&'static str>,
) -> Plan<'a> {
    let mut plan = Plan::new();
    for field in fields {
        if let Some(purpose) = purpose_of(field)
            && plan.iter().all(|slot| slot.purpose != purpose)
        {
            plan.push(Slot::new(purpose, field));
        }
    }
    plan
}
