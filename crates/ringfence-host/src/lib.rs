//! Internal to ringfence: no item here is a stable interface.
