<!-- Path-integral MD of 64 molecules with 8 beads, for a LAMMPS client. -->
<simulation verbosity="low">
  <output prefix="pimd">
    <properties stride="10" filename="out">
      [ step, temperature{kelvin}, potential{electronvolt}, kinetic_cv{electronvolt}, pressure_cv{bar} ]
    </properties>
  </output>
  <total_steps>500</total_steps>
  <ffsocket name="lammps" mode="unix">
    <address>liquid</address>
    <exit_on_disconnect>true</exit_on_disconnect>
  </ffsocket>
  <system>
    <initialize nbeads="8">
      <file mode="ase">box.xyz</file>
      <velocities mode="thermal" units="kelvin">300</velocities>
    </initialize>
    <forces><force forcefield="lammps"/></forces>
    <ensemble><temperature units="kelvin">300</temperature></ensemble>
    <motion mode="dynamics">
      <dynamics mode="nvt">
        <timestep units="femtosecond">0.25</timestep>
        <thermostat mode="pile_l"><tau units="femtosecond">50</tau></thermostat>
      </dynamics>
    </motion>
  </system>
</simulation>
