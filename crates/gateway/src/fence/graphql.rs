//! Checks requests to GitHub's GraphQL API, on which most of `gh` runs.
//!
//! From any object there are paths to all that a token can see, so a query may follow only edges
//! that are known to stay in the repository.

use async_graphql_parser::types::{
    ExecutableDocument, Field, OperationType, Selection, SelectionSet,
};
use dormouse_base::text::quoted;
use serde_json::{Map, Value};

use super::scope::{OutOfScope, check_keys, source_branch};

/// The most opening brackets in a query. The parser recurses at each.
const MAX_BRACKETS: usize = 200;
const MAX_SELECTIONS: usize = 2000;
const MAX_DEPTH: usize = 32;

/// Edges that lead to more of the same repository.
const INWARD_EDGES: &str = "authors autoMergeRequest baseRef branchProtectionRule \
    checkRunCountsByState checkSuite comments commit commits contexts defaultBranchRef edges files \
    issue issueOrPullRequest issues issueTemplates labels latestReviews mergeCommit milestone node \
    nodes pageInfo potentialMergeCommit pullRequest pullRequests pullRequestTemplates \
    reactionGroups ref reviewRequests reviews reviewThreads statusCheckRollup \
    statusContextCountsByState target workflow workflowRun";
/// Edges that lead to people, projects and other repositories.
const OUTWARD_EDGES: &str = "assignedActors assignees author enabledBy headRepository \
    headRepositoryOwner mergedBy owner parent projectCards projectItems requestedReviewer user \
    users";
/// All that may be asked of what lies outside the repository: enough to name it.
const OUTSIDE_FIELDS: &str = "__typename allowSquashMerge column databaseId defaultBranchRef \
    description endCursor fieldValueByName hasIssuesEnabled hasNextPage hasWikiEnabled id \
    isPrivate login mergeCommitAllowed name nameWithOwner nodes optionId organization owner \
    pageInfo project rebaseMergeAllowed slug squashMergeAllowed title totalCount viewerPermission";

const PULL_REQUEST_INPUTS: [&str; 7] = [
    "repositoryId",
    "baseRefName",
    "headRefName",
    "title",
    "body",
    "draft",
    "maintainerCanModify",
];

/// Where in the graph a selection is.
#[derive(Clone, Copy)]
enum Zone {
    QueryRoot,
    MutationRoot,
    InsideRepository,
    OutsideRepository,
    Schema,
}

struct Walk<'a> {
    repository: &'a str,
    repository_id: &'a str,
    document: &'a ExecutableDocument,
    variables: &'a Value,
    selections_seen: usize,
    source_branches: Vec<String>,
}

/// Checks a request's `body`. Returns the branches that it opens pull requests from.
pub fn check(
    repository: &str,
    repository_id: &str,
    body: &Map<String, Value>,
) -> Result<Vec<String>, OutOfScope> {
    check_keys(body, &["query", "variables", "operationName"])?;
    let query = body
        .get("query")
        .and_then(Value::as_str)
        .unwrap_or_default();
    let document = parse(query)?;

    let mut walk = Walk {
        repository,
        repository_id,
        document: &document,
        variables: body.get("variables").unwrap_or(&Value::Null),
        selections_seen: 0,
        source_branches: Vec::new(),
    };
    for (_, operation) in document.operations.iter() {
        let root = match operation.node.ty {
            OperationType::Query => Zone::QueryRoot,
            OperationType::Mutation => Zone::MutationRoot,
            OperationType::Subscription => return Err(OutOfScope::new("subscriptions")),
        };
        walk.check_selections(&operation.node.selection_set.node, root, 0)?;
    }
    Ok(walk.source_branches)
}

fn parse(query: &str) -> Result<ExecutableDocument, OutOfScope> {
    // Comments, escapes and block strings are where parsers come to differ.
    let is_ambiguous = query.contains(['#', '\\']) || query.contains(r#"""""#);
    if is_ambiguous || query.matches(['{', '[', '(']).count() > MAX_BRACKETS {
        return Err(OutOfScope::new(format!(
            "a query with comments, escapes, block strings or over {MAX_BRACKETS} brackets"
        )));
    }
    async_graphql_parser::parse_query(query)
        .map_err(|_| OutOfScope::new("a query that is not GraphQL"))
}

impl Walk<'_> {
    fn check_selections(
        &mut self,
        selections: &SelectionSet,
        zone: Zone,
        depth: usize,
    ) -> Result<(), OutOfScope> {
        let document = self.document;
        for selection in &selections.items {
            self.selections_seen += 1;
            if self.selections_seen > MAX_SELECTIONS || depth > MAX_DEPTH {
                return Err(OutOfScope::new(format!(
                    "a query of over {MAX_SELECTIONS} fields or {MAX_DEPTH} levels"
                )));
            }

            let mut inner_zone = zone;
            let inner = match &selection.node {
                Selection::Field(field) => {
                    inner_zone = self.enter(&field.node, zone)?;
                    &field.node.selection_set
                }
                Selection::InlineFragment(fragment) => &fragment.node.selection_set,
                Selection::FragmentSpread(spread) => {
                    let Some(fragment) = document.fragments.get(&spread.node.fragment_name.node)
                    else {
                        return Err(OutOfScope::new("a query with a missing fragment"));
                    };
                    &fragment.node.selection_set
                }
            };
            self.check_selections(&inner.node, inner_zone, depth + 1)?;
        }
        Ok(())
    }

    /// Checks that `field` may be selected in `zone`, and returns the zone that it leads to.
    fn enter(&mut self, field: &Field, zone: Zone) -> Result<Zone, OutOfScope> {
        let name = field.name.node.as_str();
        let is_in = |list: &str| list.split_whitespace().any(|listed| listed == name);
        let is_scalar = field.selection_set.node.items.is_empty();
        match (zone, name) {
            (Zone::QueryRoot, "repository") => {
                self.check_repository(field)?;
                Ok(Zone::InsideRepository)
            }
            (Zone::QueryRoot, "viewer") => Ok(Zone::OutsideRepository),
            (Zone::QueryRoot, "__type") | (Zone::Schema, _) => Ok(Zone::Schema),
            (Zone::MutationRoot, "createPullRequest") => {
                let branch = self.check_pull_request(field)?;
                self.source_branches.push(branch);
                Ok(Zone::InsideRepository)
            }
            (Zone::InsideRepository, _) if is_in(OUTWARD_EDGES) => Ok(Zone::OutsideRepository),
            (Zone::InsideRepository, _) if is_in(INWARD_EDGES) => Ok(zone),
            (Zone::InsideRepository, _) if is_scalar && name != "tempCloneToken" => Ok(zone),
            (Zone::OutsideRepository, _) if is_in(OUTSIDE_FIELDS) => Ok(zone),
            _ => Err(OutOfScope::new(format!(
                "the GraphQL field {}",
                quoted(name)
            ))),
        }
    }

    /// Checks that a `repository` field names the fence's own repository.
    fn check_repository(&self, field: &Field) -> Result<(), OutOfScope> {
        let owner = self.argument(field, "owner").unwrap_or_default();
        let name = self.argument(field, "name").unwrap_or_default();
        let owner = owner.as_str().unwrap_or_default();
        let name = name.as_str().unwrap_or_default();

        let named = format!("{owner}/{name}");
        if !named.eq_ignore_ascii_case(self.repository) {
            return Err(OutOfScope::new(quoted(&named)));
        }
        Ok(())
    }

    /// Checks a `createPullRequest` field, and returns the branch that the pull request is from.
    fn check_pull_request(&self, field: &Field) -> Result<String, OutOfScope> {
        // Written in place, an object could have a field twice.
        let has_only_variables = field
            .arguments
            .iter()
            .all(|(_, value)| value.node.to_string().starts_with('$'));
        let input = match self.argument(field, "input") {
            Some(Value::Object(input)) if has_only_variables => input,
            _ => return Err(OutOfScope::new("a pull request whose input is no variable")),
        };

        check_keys(&input, &PULL_REQUEST_INPUTS)?;
        if input.get("repositoryId").and_then(Value::as_str) != Some(self.repository_id) {
            return Err(OutOfScope::new("a pull request in another repository"));
        }
        source_branch(self.repository, input.get("headRefName"))
    }

    /// The value of an argument, provided that it is given exactly once, and that the request has
    /// a value for every variable in it.
    fn argument(&self, field: &Field, name: &str) -> Option<Value> {
        let mut given = field
            .arguments
            .iter()
            .filter(|(given, _)| given.node == name);
        let (_, value) = given.next()?;
        if given.next().is_some() {
            return None;
        }
        let constant: Result<_, ()> = value.node.clone().into_const_with(|variable| {
            let value = self.variables.get(variable.as_str()).ok_or(())?;
            value.clone().try_into().map_err(|_| ())
        });
        constant.ok()?.into_json().ok()
    }
}
