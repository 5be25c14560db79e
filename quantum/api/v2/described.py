"""What the usual verbs of a declared resource say of themselves."""

from typing import Any, Literal

from quantum.api.about import About, Changes, Either, Form, Maybe, New, Noted, Shown
from quantum.core import crud, listing
from quantum.core.fields import Field
from quantum.core.kinds import Boolean, Choice, Integer, Nullable, Time, Uuid
from quantum.core.resource import Resource

FIELDS = {"fields": Noted([str], "Show only these fields.")}

_LINKS = [{"rel": Literal["next", "previous"], "href": str}]
_FILTERS = {
    "tags": Noted(str, "It has all of these tags, which commas separate."),
    "tags-any": Noted(str, "It has one of these tags."),
    "not-tags": Noted(str, "It lacks one of these tags."),
    "not-tags-any": Noted(str, "It has none of these tags."),
    "changed_since": Noted(Time(), "It was made or changed at this time, or later."),
    "fixed_ips": Noted([str], "ip_address=A, ip_address_substr=TEXT or subnet_id=ID."),
}


def index(resource: Resource[Any]) -> About:
    filters = {name: _filter(field) for name, field in listing.filterable(resource).items()}
    filters |= {name: [str] for name in resource.filters}
    return About(
        f"List {words(resource.collection)}",
        reply={
            resource.collection: [Shown(resource)],
            f"{resource.collection}_links": Maybe(_LINKS, "Only if the request has a limit."),
        },
        query={
            **{name: _FILTERS.get(name, form) for name, form in filters.items()},
            **FIELDS,
            "sort_key": [Choice(listing.sortable(resource))],
            "sort_dir": Noted([Choice(("asc", "desc"))], "One for each sort_key."),
            "limit": Noted(Integer(), "The size of a page. With 0, the list is whole."),
            "marker": Noted(str, "The id of the last item of the page before."),
            "page_reverse": Noted(bool, "Take the page before the marker."),
        },
        roles=resource.readers,
    )


def show(resource: Resource[Any], **query: Form) -> About:
    return About(
        f"Show {one(resource)}",
        reply={resource.name: Shown(resource)},
        query={**FIELDS, **query},
        roles=resource.readers,
    )


def create(resource: Resource[Any]) -> About:
    return About(
        f"Create {one(resource)}, or several",
        body=one_or_several(resource, New(resource)),
        reply=Either({resource.name: Shown(resource)}, {resource.collection: [Shown(resource)]}),
        roles=resource.writers,
    )


def update(resource: Resource[Any]) -> About:
    return About(
        f"Change {one(resource)}",
        body={resource.name: Changes(resource)},
        reply={resource.name: Shown(resource)},
        roles=resource.writers,
        conditional="revision_number" in resource.by_name,
    )


def delete(resource: Resource[Any]) -> About:
    conditional = "revision_number" in resource.by_name
    return About(f"Delete {one(resource)}", roles=resource.writers, conditional=conditional)


def action(summary: str, resource: Resource[Any], body: Form = None) -> About:
    """Of a route that changes a resource, and answers with it."""
    return About(summary, body=body, reply={resource.name: Shown(resource)}, roles=resource.writers)


def one_or_several(resource: Resource[Any], form: Form) -> Form:
    several = Noted([form], f"From 1 to {crud.MAX_BULK}. All are made, or none.")
    return Either({resource.name: form}, {resource.collection: several})


def words(name: str) -> str:
    for joined, apart in (("floatingip", "floating IP"), ("subnetpool", "subnet pool")):
        name = name.replace(joined, apart)
    return name.replace("_", " ").replace("vif", "VIF").replace(" ip ", " IP ")


def one(resource: Resource[Any]) -> str:
    return f"{'an' if resource.name[0] in 'aeio' else 'a'} {words(resource.name)}"


def _filter(field: Field) -> Form:
    """A filter may be repeated, and then any of its values will do."""
    kind = field.kind.kind if isinstance(field.kind, Nullable) else field.kind
    return [kind if isinstance(kind, Boolean | Choice | Integer | Uuid) else str]
