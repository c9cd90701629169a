<?xml version="1.0" encoding="UTF-8"?>
<!-- Cuts a call of set_status down to the job's id and status. Any other call gives nothing, and so is dropped. -->
<xsl:stylesheet version="1.0" xmlns:xsl="http://www.w3.org/1999/XSL/Transform" xmlns:c="urn:example:method-call"
                exclude-result-prefixes="c">
  <xsl:param name="seen" select="0"/>

  <xsl:template match="/">
    <xsl:for-each select="c:methodCall[c:method = 'set_status']">
      <job number="{$seen}">
        <id><xsl:value-of select="c:param[@name = 'job_id']/c:int"/></id>
        <status><xsl:value-of select="c:param[@name = 'status']/c:string"/></status>
      </job>
    </xsl:for-each>
  </xsl:template>
</xsl:stylesheet>
