"""OLD."""

from gtpipe.perception.labels.column_choice import ColumnChooser
from gtpipe.perception.model.schema import Column


class Columns(ColumnChooser):
    def objects_of(self, mask: Column | None) -> Column | None:
        return mask and self.use(mask.objects)
