"""Output that always obeys a regex, a JSON schema or a grammar. The parser and its token masks are llguidance's."""

from pronk.engine.constraints.compiler import ConstraintCompiler
from pronk.engine.constraints.kinds import Choice, Constraint, Grammar, JsonSchema, Regex
from pronk.engine.constraints.matcher import Matcher

__all__ = ["Choice", "Constraint", "ConstraintCompiler", "Grammar", "JsonSchema", "Matcher", "Regex"]
