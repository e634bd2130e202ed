---
cmde_units: >-
  {{ cmde_components.keys() | map('regex_replace', '^', 'cmde@') | list
     + (['cmde-backup.timer'] if 'dispatcher' in cmde_components else []) }}
