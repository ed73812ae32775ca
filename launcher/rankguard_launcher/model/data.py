"""Frozen records. dataclasses would do, but takes longer to load than a supervisor does."""

from typing import TYPE_CHECKING, Any, ClassVar

if TYPE_CHECKING:
    from typing_extensions import Self, dataclass_transform
else:

    def dataclass_transform(**_):
        return lambda cls: cls


@dataclass_transform(frozen_default=True)
class Data:
    """A subclass lists its fields as annotations. Unlike tuples, two kinds are never equal."""

    FIELDS: ClassVar[tuple[str, ...]] = ()
    _defaults: ClassVar[dict[str, Any]]

    def __init_subclass__(cls) -> None:
        cls.FIELDS = tuple(cls.__annotations__)
        cls._defaults = {name: vars(cls)[name] for name in cls.FIELDS if name in vars(cls)}
        type.__setattr__(cls, "__match_args__", cls.FIELDS)

    def __init__(self, *values: Any, **named: Any) -> None:
        fields, names = self.__dict__, self.FIELDS
        fields.update(self._defaults)
        fields.update(zip(names, values))  # noqa: B905
        fields.update(named)
        is_odd = len(values) > len(names) or (named and named.keys() - names)
        if is_odd or len(fields) != len(names):
            raise TypeError(f"{type(self).__name__} has the fields {self.FIELDS}")

    def values(self) -> list[Any]:
        return [getattr(self, name) for name in self.FIELDS]

    def replace(self, **changes: Any) -> "Self":
        return type(self)(**vars(self) | changes)

    def __setattr__(self, name: str, _: object) -> None:
        raise AttributeError(f"{type(self).__name__}.{name} cannot be changed")

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and vars(other) == vars(self)

    def given(self) -> dict[str, Any]:
        """The fields that do not have their defaults."""
        fields = ((name, getattr(self, name)) for name in self.FIELDS)
        return {name: value for name, value in fields if value != self._defaults.get(name, Data)}

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{n}={v!r}' for n, v in self.given().items())})"
