"""Python's Jinja2 as transformers sets it up for chat templates."""

import json
from copy import deepcopy
from datetime import datetime

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.sandbox import ImmutableSandboxedEnvironment


class Generation(Extension):
    tags = frozenset({"generation"})

    def parse(self, parser):
        next(parser.stream)
        body = parser.parse_statements(["name:endgeneration"], drop_needle=True)
        return jinja2.nodes.CallBlock(self.call_method("inside"), [], [], body)

    def inside(self, caller):
        return caller()


def tojson(value, ensure_ascii=False, indent=None, separators=None, sort_keys=False):
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def raise_exception(message):
    raise jinja2.TemplateError(message)


ENVIRONMENT = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=[Generation, loopcontrols])
ENVIRONMENT.filters["tojson"] = tojson
ENVIRONMENT.globals.update(raise_exception=raise_exception, strftime_now=lambda form: datetime.now().strftime(form))


def renderings(source, variable_sets):
    """The text for each set of variables, or None where Jinja fails."""

    def attempt(work):
        try:
            return work()
        except Exception:
            return None

    template = attempt(lambda: ENVIRONMENT.from_string(source))
    return [attempt(lambda variables=variables: template.render(deepcopy(variables))) for variables in variable_sets]
