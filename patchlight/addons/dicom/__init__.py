"""Results as DICOM objects. They alone, of all outputs, carry their slide's identifiers."""
