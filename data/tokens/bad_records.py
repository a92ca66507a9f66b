"""Records of raw text that cannot be read."""

from pydantic import BaseModel

from shardtune.configs.errors import UserError


class BadRecords(BaseModel):
    skips: bool
    count: int = 0
    first: str = ""

    def add(self, fault: UserError) -> None:
        if not self.skips:
            raise UserError(f"{fault} (--skip_bad_records counts such records and goes on.)") from fault
        self.count += 1
        self.first = self.first or str(fault)

    @property
    def dropped(self) -> dict[str, int]:
        return {"bad_record": self.count} if self.count else {}

    @property
    def note(self) -> str:
        return f"The first bad record: {self.first}" if self.first else ""
